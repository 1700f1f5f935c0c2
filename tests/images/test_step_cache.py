"""What a build takes from earlier ones, and what it never does."""

import http.server
import os
import threading
import time

import anyio
import pytest

from stockade.client.warden import ask
from stockade.images.build_cache import KEPT_S, MOST_KEPT, prune_caches
from stockade.inputs import compose
from stockade.inputs.dockerfile import build as dockerfile_build
from stockade.inputs.dockerfile import context, progress, recent_sources
from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.pull import import_image
from stockade.spec.document import parse
from stockade.spec.home import Home
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.policy_files import PackageSources
from stockade.wire.images import PruneImages
from tests.images.samples import Contents, shell_tree

pytestmark = pytest.mark.anyio
NONCE = "cat /proc/sys/kernel/random/uuid"
NAME = "files.example.test"


def quick(**build):
    return parse(Policy, {"isolation": "gvisor", "build": {"isolation": "container", **build}}, "the test")


def get(port):
    request = rf"GET / HTTP/1.1\r\nHost: {NAME}:{port}\r\nConnection: close\r\n\r\n"
    return f"exec 3<>/dev/tcp/{NAME}/{port} && printf '{request}' >&3 && cat <&3"


def door(port):
    return {"allow": [f"{NAME}:{port}"], "hosts": {NAME: "127.0.0.1"}}


@pytest.fixture(scope="module", autouse=True)
def base(bare_home, tmp_path_factory):
    anyio.run(import_image, "shell", shell_tree(tmp_path_factory.mktemp("shell"), "getent"))


@pytest.fixture
def meeting():
    """A server that answers nobody until `company` has as many as it wants."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.company.wait(120)
            self.send_response(200)
            self.send_header("Content-Length", "3")
            self.end_headers()
            self.wfile.write(b"met")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.company = threading.Barrier(1)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


async def test_only_what_follows_an_edit_runs_again_and_only_for_the_same_task(bare_home, tmp_path):
    async def build(folder, last, **options):
        (context := tmp_path / folder).mkdir(exist_ok=True)
        mounted = f"RUN --mount=type=cache,target=/c echo {last} >>/c/all; cat /c/all >/mounted"
        (context / "Dockerfile").write_text(f"FROM shell\nRUN {NONCE} >/nonce\n{mounted}\n")
        built = Contents(await build_image(context, policy=quick(), **options))
        return built.text("nonce"), built.text("mounted").split(), built.image.record.layers

    nonce, _, layers = await build("task", "one")
    again, mounted, later = await build("task", "two")
    assert (again, mounted, later[:2], len(later)) == (nonce, ["one", "two"], layers[:2], 3)
    other, mounted, _ = await build("other", "two")
    assert other != nonce and mounted == ["two"]
    fresh, mounted, _ = await build("task", "two", cache=False)
    assert fresh != nonce and mounted == ["two"]

    caches = bare_home.path / "build-caches"
    await ask(PruneImages(unused_for=3600))
    would = await ask(PruneImages(unused_for=0.001, dry_run=True))
    assert len(list(caches.glob("0/*"))) == 2
    assert (await ask(PruneImages(unused_for=0.001))).freed_bytes == would.freed_bytes
    assert not list(caches.glob("0/*"))
    await import_image("shell", shell_tree(tmp_path / "shell", "getent"))


async def test_two_tasks_share_no_build_whose_base_mounts_a_cache_for_it(tmp_path):
    trigger = "FROM shell\nONBUILD RUN --mount=type=cache,target=/c :"
    await build_image(tmp_path, trigger, policy=quick(), name="mounts")
    built = [await build_image(tmp_path, "FROM mounts", policy=quick(), service=name) for name in "aab"]
    assert built[0] == built[1] != built[2]


def test_each_user_keeps_only_their_latest_caches(tmp_path):
    caches = [tmp_path / f"build-caches/0/{age}" for age in range(MOST_KEPT + 2)] + [tmp_path / "build-caches/7/99"]
    for cache in caches:
        cache.mkdir(parents=True)
        os.utime(cache, (0, time.time() - int(cache.name)))
    prune_caches(Home(tmp_path), None, KEPT_S)
    assert [cache for cache in caches if not cache.exists()] == caches[MOST_KEPT:-1]


async def test_a_log_beside_the_dockerfile_causes_no_new_build_and_fails_none(tmp_path, monkeypatch):
    (tmp_path / "given").write_text("given")
    (log := tmp_path / "log").write_text("1")
    first = await build_image(tmp_path, "FROM shell\nCOPY given /", policy=quick())
    log.write_text("2")
    assert await build_image(tmp_path, "FROM shell\nCOPY given /", policy=quick()) == first

    def pack_after_a_write(*arguments):
        monkeypatch.undo()
        log.write_text("longer")
        return context.pack_context(*arguments)

    monkeypatch.setattr(dockerfile_build, "pack_context", pack_after_a_write)
    assert Contents(await build_image(tmp_path, "FROM shell\nCOPY . /", policy=quick())).text("log") == "longer"


async def test_a_cached_step_that_lost_a_download_says_so_until_the_policy_allows_it(tmp_path, meeting, capsys):
    async def build(last, **rules):
        (tmp_path / "Dockerfile").write_text(f"FROM shell\nRUN ({get(meeting.server_port)}) >/got; true\nRUN : {last}")
        built = Contents(await build_image(tmp_path, policy=quick(**rules)))
        denied = built.image.record.denied
        return "CACHED [2/3]" in capsys.readouterr().err, denied and denied.names, built.text("got")[-3:]

    assert await build(1) == (False, (NAME,), "")
    assert await build(2) == (True, (NAME,), "")
    assert await build(3, egress=door(meeting.server_port)) == (False, None, "met")


async def test_a_step_that_lost_a_download_runs_again_once_the_host_has_that_source(tmp_path, meeting, monkeypatch):
    async def build(last, **sources):
        monkeypatch.setattr(recent_sources, "recent_package_sources", lambda _: PackageSources(**sources))
        text = f"FROM shell\nRUN ({get(meeting.server_port)}) >/got; true\nRUN : {last}"
        return Contents(await build_image(tmp_path, text, policy=quick(egress={"package_sources": True}))).text("got")

    assert await build("without") == ""
    assert (await build("with", **door(meeting.server_port))).endswith("met")


async def test_stages_and_services_build_side_by_side(tmp_path, meeting):
    meeting.company, port = threading.Barrier(3), meeting.server_port
    (tmp_path / "stages").write_text(
        f"FROM shell AS a\nRUN {get(port)} >/a\nFROM shell\nRUN {get(port)} >/b\nCOPY --from=a /a /a\n"
    )
    (tmp_path / "plain").write_text(f"FROM shell\nRUN {get(port)} >/c\n")
    services = "{default: {build: {dockerfile: stages}}, other: {build: {dockerfile: plain}}}"
    (file := tmp_path / "compose.yaml").write_text(f"services: {services}")
    policy = quick(egress=door(port))
    spec = await compose.stock(compose.load(file, metadata={}, policy=policy), policy)
    stages, plain = (Contents(service.image) for service in spec.services)
    assert [stages.text("a")[-3:], stages.text("b")[-3:], plain.text("c")[-3:]] == ["met"] * 3


async def test_a_service_takes_folders_images_and_services_as_contexts(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/given").write_text("given")
    (file := tmp_path / "compose.yaml").write_text("""
        services:
          default:
            build:
              dockerfile_inline: "FROM parent\\nCOPY --from=files given /\\nCOPY --from=image /bin/id /id"
              additional_contexts: {parent: "service:Maker", files: shared, image: "docker-image://shell"}
          Maker: {build: {dockerfile_inline: "FROM shell\\nENV MADE=yes"}}
    """)
    spec = await compose.stock(compose.load(file, metadata={}, policy=quick()), quick())
    built = Contents(spec.services[0].image)
    assert (built.text("given"), "id" in built.members, "MADE=yes" in built.image.config.env) == ("given", True, True)


async def test_a_slow_step_shows_life_and_finds_its_own_name_with_no_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "REMINDER_S", 0.2)
    text = "FROM shell\nRUN getent hosts $HOSTNAME >/own && echo halfway && sleep 1\n"
    built = Contents(await build_image(tmp_path, text))
    assert built.text("own").startswith("127.0.0.1") and not built.image.record.denied
    assert " s so far: halfway\n" in capsys.readouterr().err
