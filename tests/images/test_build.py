import http.server
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest

import stockade
from stockade.client.warden import ask_now
from stockade.errors import InputError
from stockade.evidence.folder import read_events
from stockade.evidence.verify import verify
from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.pull import ensure_image, import_image
from stockade.spec.document import parse
from stockade.spec.home import Home
from stockade.spec.policy.policy import Policy
from stockade.warden.ledger import Ledger
from stockade.wire.images import AliasImage
from tests.images.dockerfile_cases import add_marked_files
from tests.images.samples import Contents, leftovers, shell_tree
from tests.wardens import running_warden, wait_until

pytestmark = pytest.mark.anyio
both_isolations = pytest.mark.parametrize("isolation", ["gvisor", "container"])


def policy(**build):
    return parse(Policy, {"build": build}, "the test")


@pytest.fixture(scope="module", autouse=True)
def base(bare_home, tmp_path_factory):
    anyio.run(import_image, "shell", shell_tree(tmp_path_factory.mktemp("shell"), "mknod", "mkfifo", "cp"))
    ask_now(AliasImage(name="debian:*", target="shell"))


STAGES = """\
ARG TAG=stable
FROM debian:$TAG AS maker
ARG WORD=unset
COPY . /context
RUN echo $WORD >/made && chown 1000:1000 /made && chmod 4755 /made
FROM never-pulled AS unused
FROM shell
COPY --from=maker /made /made
COPY --from=maker /context /context
RUN <<END
#!/bin/bash
rm /bin/sleep
echo "$((6 * 7))" >/answer
END
ENV A=1
USER agent
HEALTHCHECK --interval=2s CMD ["id"]
ONBUILD RUN echo fired >/fired
"""


async def test_a_multi_stage_build_is_made_once_and_again_when_its_inputs_change(tmp_path, capsys):
    for name, text in {"Dockerfile": STAGES, ".dockerignore": "*.key", "a.key": "", "kept": "1"}.items():
        (tmp_path / name).write_text(text)
    made = []

    async def build():
        made.append(await build_image(tmp_path, args={"WORD": "two words"}, name="app"))

    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(build)
    (tmp_path / "a.key").write_text("ignored")
    await build()
    assert (len(set(made)), capsys.readouterr().err.count("Building")) == (1, 1)
    contents = Contents("app")
    assert (contents.text("made"), contents.text("answer")) == ("two words\n", "42\n")
    assert (contents.members["made"].uid, contents.members["made"].mode) == (1000, 0o4755)
    assert {"bin/sleep", "fired", "context/a.key", "context/kept"} & contents.members.keys() == {"context/kept"}
    config = contents.image.config
    assert ("A=1" in config.env, config.user, config.healthcheck.interval_s) == (True, "agent", 2)
    assert contents.image.substitutions == Contents(made[0]).image.substitutions == {"debian:stable": "shell:latest"}

    (tmp_path / "kept").write_text("2")
    assert Contents(await build_image(tmp_path, target="maker")).text("context/kept") == "2"


async def test_a_build_inherits_its_bases_settings_and_substitutions(tmp_path):
    await build_image(tmp_path, "FROM debian:12\nENV A=1\nWORKDIR /app\nONBUILD COPY given .\n", name="parent")
    (tmp_path / "given").write_text("given")
    child = Contents(await build_image(tmp_path, "FROM parent\n"))
    assert (child.text("app/given"), "A=1" in child.image.config.env) == ("given", True)
    assert child.image.substitutions == {"debian:12": "shell:latest"}


@both_isolations
async def test_a_step_runs_behind_the_stated_boundary(tmp_path, isolation, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "of the caller")
    step = "RUN (cat /proc/version /proc/self/status /proc/self/uid_map; export -p; ls /) >/seen 2>&1"
    built = await build_image(tmp_path, f"FROM shell\n{step}\n", policy=policy(isolation=isolation), cache=False)
    seen = Contents(built).text("seen")
    assert ("gvisor" in seen) == (isolation == "gvisor")
    assert not int(re.search(r"CapEff:\s(\w+)", seen)[1], 16) & 1 << 21  # CAP_SYS_ADMIN
    assert "MODEL_KEY" not in seen and "\njob\n" not in seen
    if isolation == "container":
        assert "Seccomp:\t2" in seen
        assert int(re.search(r"^ +0 +(\d+) +65536$", seen, re.MULTILINE)[1]) >= 1 << 30


async def test_a_setuid_program_works_in_a_step(tmp_path):
    steps = [
        "RUN cat $(command -v id) >/id; : >/seen; chmod 4777 /id /seen",
        "USER 1000",
        "RUN { id -u; /id -u; } >/seen",
    ]
    built = await build_image(
        tmp_path, "\n".join(["FROM shell", *steps]), policy=policy(isolation="gvisor"), cache=False
    )
    assert Contents(built).text("seen") == "1000\n0\n"


@both_isolations
async def test_what_a_step_leaves_in_tmp_is_kept(tmp_path, isolation):
    steps = ["mkdir -p /tmp", "echo first >/tmp/a", "cat /tmp/a >/b && rm /tmp/a", "echo last >/tmp/c"]
    text = "FROM shell\n" + "".join(f"RUN {step}\n" for step in steps)
    built = Contents(await build_image(tmp_path, text, policy=policy(isolation=isolation), cache=False))
    assert (built.text("b"), built.text("tmp/c")) == ("first\n", "last\n")
    assert [name for name in built.members if name.startswith("tmp/")] == ["tmp/c"]


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "7")
            self.end_headers()
            self.wfile.write(b"fetched")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@both_isolations
async def test_a_build_reaches_only_what_its_own_policy_allows(bare_home, tmp_path, server, isolation):
    name, port = "files.example.test", server.server_port
    get = rf"GET /run HTTP/1.1\r\nHost: {name}:{port}\r\nConnection: close\r\n\r\n"
    step = f"RUN exec 3<>/dev/tcp/{name}/{port} && printf '{get}' >&3 && cat <&3 >/run-got"
    text = f"FROM shell\n{step}\nADD http://{name}:{port}/add /add-got\n{step}\n"
    door = {"allow": [f"{name}:{port}"], "hosts": {name: "127.0.0.1"}}

    only_for_cells = parse(Policy, {"egress": door, "build": {"isolation": isolation}}, "the test")
    with pytest.raises(InputError, match=f"The gateway refused {name}") as caught:
        await build_image(tmp_path, text, policy=only_for_cells, cache=False)
    assert server.asked == []
    evidence = bare_home.evidence / re.search(r"Evidence: run (\S+)\.", caught.value.message)[1]
    assert any(event.fields.get("host") == name and not event.fields["allowed"] for event in read_events(evidence))
    assert verify(evidence).state == "whole"

    built = Contents(await build_image(tmp_path, text, policy=policy(isolation=isolation, egress=door), cache=False))
    assert sorted(server.asked) == ["/add", "/run", "/run"]
    assert built.text("run-got").endswith("fetched") and built.text("add-got") == "fetched"


def test_a_build_that_lost_a_download_says_so_each_time_and_is_made_again_under_new_rules(tmp_path, server, capsys):
    name, port = "files.example.test", server.server_port
    get = rf"GET / HTTP/1.1\r\nHost: {name}:{port}\r\nConnection: close\r\n\r\n"
    fetch = f"exec 3<>/dev/tcp/{name}/{port} && printf '{get}' >&3 && cat <&3"
    text = f"FROM shell\nRUN ({fetch}) >/got; (exec 3<>/dev/tcp/optional.example.test/80); true\n"
    door = {"allow": [f"{name}:{port}"], "hosts": {name: "127.0.0.1"}}

    def run(**rules):
        """Whether it was built, what each warning names, and whether the image holds the download."""

        async def two_samples():
            for _ in range(2):
                await build_image(tmp_path, text, policy=policy(isolation="container", **rules), name="lossy")

        anyio.run(two_samples)
        said = capsys.readouterr().err
        lost = re.findall(r"went on without (.*), so", said)
        return said.count("Building"), lost, Contents("lossy").text("got").endswith("fetched")

    assert run() == (1, [f"{name}, optional.example.test"], False)
    assert run() == (0, [f"{name}, optional.example.test"], False)
    assert run(egress=door) == (1, ["optional.example.test"], True)
    assert run(egress=door) == run() == (0, ["optional.example.test"], True)
    anyio.run(ensure_image, "lossy")
    assert "the build of lossy went on without optional.example.test" in capsys.readouterr().err


async def test_a_gvisor_cell_can_use_the_pipe_and_the_access_list_that_a_step_made(tmp_path, capsys):
    add_marked_files(tmp_path)
    inherited = os.getxattr(tmp_path / "marked/listed", "system.posix_acl_access")
    os.setxattr(tmp_path / "marked", "system.posix_acl_default", inherited)
    steps = "RUN --mount=target=/in mkfifo /pipe && cp -a /in/marked /etc/"
    image = await build_image(tmp_path, f"FROM shell\n{steps}\n", policy=policy())
    assert '"/etc/marked" has a default ACL' in capsys.readouterr().err
    async with stockade.open_run({"isolation": "gvisor"}) as run, run.cell(image) as cell:
        assert (await cell.exec(["sh", "-c", "echo through >/pipe & cat /pipe"])).stdout == b"through\n"
        assert (await cell.exec(["cat", "/etc/marked/listed"], user="1000:1000")).stdout == b"listed\n"
        assert b"denied" in (await cell.exec(["cat", "/etc/marked/listed"], user="1001:0")).stderr


async def test_a_changed_attribute_in_the_context_makes_a_new_image(tmp_path):
    add_marked_files(tmp_path)
    for note in ("one", "two"):
        os.setxattr(tmp_path / "marked/noted", "user.note", note.encode())
        built = Contents(await build_image(tmp_path, "FROM scratch\nCOPY marked/noted /\n", policy=policy()))
        assert built.members["noted"].pax_headers["SCHILY.xattr.user.note"] == note


async def test_a_device_works_in_its_step_and_the_build_says_that_it_goes(tmp_path, capsys):
    steps = "RUN exec 2>/dev/null; mknod /etc/zero c 1 5 && chmod 666 /etc/zero && head -c 3 /etc/zero >/read"
    built = Contents(await build_image(tmp_path, f"FROM shell\n{steps}\n", policy=policy()))
    assert built.text("read") == "\0\0\0" and "etc/zero" not in built.members
    assert re.search('Warning: .*"/etc/zero" is a device, which lasts only until', capsys.readouterr().err)
    with pytest.raises(InputError, match="Fix: Only gVisor lets a step make devices"):
        await build_image(tmp_path, "FROM shell\nRUN mknod /null c 1 3\n", policy=policy(isolation="container"))


@pytest.mark.parametrize(
    ("step", "budgets", "cause"),
    [
        ("RUN echo its last words; exit 7", {}, "its last words\n.*exit code: 7"),
        ("COPY absent /", {}, "line 2:\n.*absent.*not found"),
        ("RUN head -c 200M /dev/zero >/big", {"disk": "100MiB"}, "ran out of room"),
        pytest.param(
            "RUN head -c 400M /dev/zero | cut -d x -f 2 >/dev/null",
            {"memory": "200MiB"},
            "limit of 200 MiB of memory",
            marks=pytest.mark.slow,
        ),
        ("RUN sleep 600", {"wall_clock": "2s"}, "limit of 2 s"),
    ],
)
async def test_a_failed_build_gives_its_cause_and_leaves_nothing(bare_home, tmp_path, step, budgets, cause):
    with pytest.raises(InputError, match=cause):
        await build_image(tmp_path, f"FROM shell\n{step}\n", policy=policy(budgets=budgets))
    wait_until(lambda: not leftovers(bare_home))


def test_a_builder_is_confined_and_ends_with_its_client(bare_home, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM shell\nRUN echo begun; sleep 600\n")
    command = [sys.executable, "-m", "stockade", "image", "build", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
        assert "  begun\n" in client.stderr
        cgroup = Ledger(bare_home).cgroup
        [builder] = [pid for pid in cgroup.pids() if Path(f"/proc/{pid}/cmdline").read_text().startswith("/builder")]
        status = Path(f"/proc/{builder}/status").read_text()
        assert "Seccomp:\t2" in status and int(re.search(r"Uid:\t(\d+)", status)[1]) >= 1 << 30
        client.kill()
    wait_until(lambda: not cgroup.pids() and not leftovers(bare_home))


def test_a_build_ends_with_its_warden_and_the_next_one_sweeps_up(bare_home, tmp_path, monkeypatch):
    home = Home(tmp_path / "home")
    shutil.copytree(bare_home.images, home.images)
    monkeypatch.setenv("STOCKADE_HOME", str(home.path))
    (tmp_path / "Dockerfile").write_text("FROM shell\nRUN echo begun; sleep 600\n")
    command = [sys.executable, "-m", "stockade", "image", "build", tmp_path]
    with running_warden(home) as warden, subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
        assert "  begun\n" in client.stderr
        cgroup = Ledger(home).cgroup
        assert cgroup.pids()
        warden.kill()
        assert "The warden has gone" in client.stderr.read()
    wait_until(lambda: not cgroup.pids())
    with running_warden(home):
        wait_until(lambda: not leftovers(home))
