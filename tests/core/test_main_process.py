"""A service's main process is its PID 1. Each expected value is what Docker 26.1 gives."""

import contextlib
import json

import pytest

import stockade
from stockade.evidence.folder import read_events
from tests.core.cells import output, sh

pytestmark = pytest.mark.anyio

SERVICES = """
x-base: &base {image: stockade/default, command: sleep 700, environment: {MARK: main}}
services:
  default: *base
  reaped: {<<: *base, init: true, user: agent, command: [sh, -c, "trap 'exit 7' TERM; sleep 700 & wait"]}
"""
RESTARTING = """
services:
  default: {image: stockade/default, command: sleep 700}
  web:
    image: stockade/default
    restart: always
    command: [sh, -c, "echo $$$$ >>/lives; trap 'exit 1' TERM; python3 -m http.server -d / 80 & wait"]
"""


@pytest.fixture
def started(isolation, tmp_path):
    @contextlib.asynccontextmanager
    async def start(text):
        (tmp_path / "compose.yaml").write_text(text)
        policy = {"isolation": isolation, "allow_emulation": True, "triggers": {"sensor_loss": "stop"}}
        async with stockade.open_run(policy) as run, run.cell(compose_file=tmp_path / "compose.yaml") as cell:
            yield cell
        start.events = list(read_events(run.evidence))
        assert not [each for each in start.events if each.kind in ("sensor.lost", "sensor.dropped")]

    return start


async def test_pid_1_is_the_tasks_own(started):
    async with started(SERVICES) as cell:
        assert await output(cell, "tr '\\0' ' ' </proc/1/cmdline") == "sleep 700"
        for service in ("default", "reaped"):
            assert await output(cell, "grep -z ^MARK= /proc/1/environ | tr -d '\\0'", service=service) == "MARK=main"
            assert await output(cell, "echo logged >/proc/1/fd/1 && echo wrote", service=service) == "wrote"
        assert await output(cell, "kill -TERM 1; kill -KILL 1; sleep 0.2; cat /proc/1/comm") == "sleep"
        assert await output(cell, "ls -A /tmp; touch /tmp/a; ln /tmp/a /opt/a && echo linked") == "linked"
        with pytest.raises(stockade.CellDiedError, match=r"(?s)status 7.*logged"):
            await sh(cell, "kill -TERM 1; sleep 60", service="reaped")
            await sh(cell, "sleep 60", service="reaped")


@pytest.mark.parametrize(
    "keys", [{}, {"healthcheck": {"test": "true", "interval": "50ms"}}], ids=["no check", "a check of something else"]
)
async def test_a_server_gets_the_head_start_that_docker_gives(started, keys):
    work = "sleep 0.5; timeout 1 sh -c 'while :; do :; done'; touch /up; sleep 700"
    service = {"image": "stockade/default", "command": ["sh", "-c", work]}
    async with started(json.dumps({"services": {"default": service | keys}})) as cell:
        assert (await cell.exec(["test", "-e", "/up"])).returncode == 0


async def test_commands_go_on_after_every_other_process_was_killed(started):
    async with started(SERVICES) as cell:
        assert b"busy" in (await sh(cell, "mv /.stockade /moved")).stderr
        for _ in range(8):  # what gVisor makes of it turns on which process goes first
            await sh(cell, "kill -KILL -1")
            assert await output(cell, "id -un", user="agent") == "agent"
        with pytest.raises(stockade.CommandTimeoutError):
            await sh(cell, "setsid sleep 701 & sleep 702", timeout=1)
        assert await output(cell, "pgrep -a sleep") == "1 sleep 700"
    assert not [each for each in started.events if each.kind == "privilege.change"]


async def test_a_restart_gives_a_new_pid_1_with_the_same_files_and_address(started):
    async with started(RESTARTING) as cell:
        lives = "until curl -sf web/lives | grep -c . | grep -qx %d; do sleep 0.1; done; curl -s web/lives"
        assert await output(cell, lives % 1, timeout=200) == "1"
        for count in (2, 3):
            await sh(cell, "kill -TERM 1", service="web")
            assert (await output(cell, lives % count, timeout=200)).split() == ["1"] * count
        await output(cell, "/bin/echo after the restart", service="web")
    assert [each.fields["status"] for each in started.events if each.kind == "service.restart"] == [1, 1]
    assert any(each.fields.get("argv") == ["/bin/echo", "after", "the", "restart"] for each in started.events)


async def test_a_socket_and_a_pipe_take_a_second_name_as_supervisords_does(started):
    script = """
import os, socket
os.chdir("/run")
listener = socket.socket(socket.AF_UNIX)
listener.bind("socket.draft"), listener.listen(), os.mkfifo("pipe.draft")
for name in ("socket", "pipe"):
    os.link(f"{name}.draft", name)
    print(os.stat(name).st_nlink, os.path.samefile(name, f"{name}.draft"))
    os.unlink(f"{name}.draft")
socket.socket(socket.AF_UNIX).connect("socket")
print(os.stat("pipe").st_nlink, os.write(os.open("pipe", os.O_RDWR), b"four"))
os.link("socket", "/etc/passwd")
"""
    async with started(SERVICES) as cell:
        done = await cell.exec(["python3", "-c", script])
    assert done.stdout.split() == b"2 True 2 True 1 4".split() and b"FileExistsError" in done.stderr


async def test_the_time_that_slow_health_checks_take_is_not_counted_against_the_service(started):
    check = {"test": "test -e /up || sleep 60", "interval": "2s", "timeout": "2s", "retries": 2}
    service = {"image": "stockade/default", "command": "sh -c 'sleep 5; touch /up; sleep 700'", "healthcheck": check}
    async with started(json.dumps({"services": {"default": service}})) as cell:
        assert (await cell.exec(["test", "-e", "/up"])).returncode == 0


@pytest.mark.parametrize(
    ("timing", "pause_s"),
    [
        ({"interval": "2s"}, 2),
        ({"interval": "50ms", "start_period": "1m"}, 5),
        ({"interval": "7s", "start_period": "4s"}, 7),
    ],
    ids=json.dumps,
)
async def test_health_is_checked_no_sooner_than_docker_checks_it(started, timing, pause_s):
    """An early check can leave a mark: a cache in front of the service keeps the error that it met."""
    check = {"test": "date +%s.%N >>/times; test $$(wc -l </times) = 3", **timing}
    service = {"image": "stockade/default", "command": "sh -c 'date +%s.%N >>/times; sleep 700'", "healthcheck": check}
    async with started(json.dumps({"services": {"default": service}})) as cell:
        began, first, second = map(float, (await output(cell, "cat /times")).split())
    assert first - began > pause_s / 2  # the service notes its start a little after the pause has begun
    assert second - first >= pause_s


@pytest.mark.parametrize(("isolation", "checks"), [("container", 2), ("gvisor", 6)])
async def test_a_service_gets_more_health_checks_under_gvisor(started, checks):
    check = {"test": "echo >>/checks; echo check $$(wc -l </checks); false", "interval": "50ms", "retries": 2}
    service = {"image": "stockade/default", "command": "sleep 700", "healthcheck": check}
    with pytest.raises(stockade.CellDiedError, match=rf"did not become healthy.* check {checks}\."):
        async with started(json.dumps({"services": {"default": service}})):
            pass
