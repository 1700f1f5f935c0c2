"""The trials that `doctor` runs, and the warning before a run."""

import pytest

import stockade
from stockade.api.run import lone_service
from stockade.client.warden import ask
from stockade.engine.capabilities import DEFAULT, mask
from stockade.host.compatibility import table as compatibility
from stockade.host.compatibility.signs import SIGNS, affected
from stockade.inputs.images.pull import import_image
from stockade.wire.images import FindImage
from tests.core.cells import output, policy_for

pytestmark = pytest.mark.anyio

# The rest must work. When a new pin mends one of these, take it out of here, the signs and docs/tasks.md.
BROKEN = {"file capabilities", "access control lists", "core dumps", "gdb -p", "gdb watchpoints", "32-bit programs"}
BY_SETUID = ("setuid programs", "setgid programs", "sudo", "a user's crontab")
BY_RAW_SOCKETS = ("nmap -sS", "tcpdump", "scapy")
NESTED = pytest.param("nested", marks=[pytest.mark.slow, pytest.mark.timeout(2400)])


@pytest.fixture(scope="module")
async def tools(home):
    if not (await ask(FindImage(reference=compatibility.TOOLS_IMAGE))).image:
        await compatibility.make_tools_image()
    return compatibility.TOOLS_IMAGE


@pytest.fixture(params=["gvisor", NESTED])
def isolation(request):
    request.getfixturevalue("guest" if request.param == "nested" else "home")
    return request.param


def check(rows):
    tried = [row for row in rows if row.tried != "nothing"]
    assert len(tried) >= 19
    # A host may pipe core dumps to a program, or let only a parent attach, and then these fail under runc too.
    assert [row for row in tried if not row.container.works and row.tool not in ("core dumps", "gdb -p")] == []
    assert [row for row in tried if row.gvisor.works is not (row.tool not in BROKEN)] == []
    assert all(row.gvisor.works or row.gvisor.detail for row in tried)


async def test_the_trials_in_the_default_image(home):
    rows = await compatibility.try_tools("stockade/default")
    check(rows)
    assert {row.tool: row.tried for row in rows}.items() >= {"sudo": "system calls", "setuid programs": "tool"}.items()


async def test_the_real_tools_work_and_the_signs_say_which_do_not(tools):
    rows = await compatibility.try_tools()
    check(rows)
    assert {row.tried for row in rows} == {"tool"}
    async with stockade.open_run({"isolation": "gvisor"}) as run, run.cell() as cell:
        warned = affected(cell.facts["runtimes"]["runsc"])
    broken = {row.tool: not row.gvisor.works for row in rows}
    assert [sign for sign in SIGNS if sign.trial in broken and broken[sign.trial] != (sign in warned)] == []


@pytest.mark.slow
@pytest.mark.timeout(2400)
async def test_the_real_tools_work_under_nested(guest, tools):
    results = await compatibility.run_trials(policy_for("nested"), tools)
    assert [each for each in results if each["works"] is not (each["tool"] not in BROKEN)] == []


@pytest.mark.parametrize(
    ("setting", "lost"),
    [({"no_new_privileges": True}, BY_SETUID), ({"cap_drop": ["NET_RAW"]}, BY_RAW_SOCKETS)],
    ids=["no-new-privileges", "cap_drop"],
)
async def test_a_task_can_take_them_away(isolation, tools, setting, lost):
    """Each setting leaves the other's tools working, which is their control."""
    results = await compatibility.run_trials(policy_for(isolation), tools, BY_SETUID + BY_RAW_SOCKETS, **setting)
    assert {each["tool"]: each["works"] for each in results} == {
        name: name not in lost for name in BY_SETUID + BY_RAW_SOCKETS
    }


async def test_a_setuid_program_gains_no_capability_that_was_dropped(isolation):
    copy = "cp /bin/cat /opt/cat; chmod u+s /opt/cat"
    held = {}
    async with stockade.open_run(policy_for(isolation)) as run:
        for dropped in ("NET_BIND_SERVICE", "ALL"):
            async with run._cell(lone_service(cap_drop=[dropped])) as cell:
                await output(cell, copy, user="root")
                status = await output(cell, "/opt/cat /proc/self/status", user="agent")
                fields = {line.split()[0]: line.split()[1:] for line in status.splitlines()}
                assert fields["Uid:"][:2] == ["1000", "0"]
                held[dropped] = int(fields["CapEff:"][0], 16)
    assert held == {"NET_BIND_SERVICE": mask(DEFAULT - {"NET_BIND_SERVICE"}), "ALL": 0}


@pytest.mark.slow
async def test_cron_runs_a_users_job(isolation, tools):
    async with stockade.open_run(policy_for(isolation)) as run, run._cell(lone_service(tools)) as cell:
        await output(cell, "echo '* * * * * id -un >/tmp/part; mv /tmp/part /tmp/ran' | crontab -", user="agent")
        await output(cell, "cron", user="root")
        assert await output(cell, "until [ -e /tmp/ran ]; do sleep 1; done; cat /tmp/ran", timeout=240) == "agent"


@pytest.mark.parametrize(
    ("version", "files"),
    [
        ("release-20261203.0-79e94b173005+stockade.1", {"gdb"}),
        ("release-20270111.0", {"gdb", "nmap"}),
        ("release-20260907.0", {"gdb", "nmap", "sudo"}),
        ("VERSION_MISSING", {"gdb", "nmap", "sudo"}),
    ],
)
def test_the_warning_follows_the_runsc(version, files):
    assert {sign.file for sign in affected(version)} & {"gdb", "nmap", "sudo"} == files


def test_what_fails_in_the_control_too_is_not_blamed_on_gvisor():
    failed = compatibility.Outcome(False, "no")
    assert compatibility.Row("tool", "tool", failed, failed).verdict == "unknown"


async def test_an_image_with_such_tools_is_warned_of_only_under_gvisor(home, tmp_path):
    for path in ("usr/bin/nmap", "usr/local/sbin/gdb", "usr/bin/setfacl-notes", "usr/share/ld-linux.so.2"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    (tmp_path / "bin").symlink_to("usr/bin")
    await import_image("tests/scanners", str(tmp_path))
    spec = lone_service("tests/scanners")
    [warning] = await compatibility.tool_warnings(spec, "gvisor")
    assert "watchpoints" in warning and "runsc release-" in warning
    assert "nmap" not in warning and "access control" not in warning and "32-bit" not in warning
    assert await compatibility.tool_warnings(spec, "nested") == [warning]
    assert await compatibility.tool_warnings(spec, "vm") == []
    assert await compatibility.tool_warnings(lone_service("tests/scanners", needs_runc=True), "gvisor") == []
    assert await compatibility.tool_warnings(lone_service(), "gvisor") == []
