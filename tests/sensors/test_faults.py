"""Sensors that stall, overflow or cannot do what the policy asks."""

import os
import signal
from pathlib import Path

import anyio
import pytest

import stockade
from stockade.api.run import lone_service
from stockade.engine.sensors import fanotify
from stockade.engine.sensors.btf import kernel_layout
from stockade.engine.sensors.tree import Tree
from stockade.spec.cell.cell import Mount
from tests.sensors.watched import watched_cell

pytestmark = pytest.mark.anyio

# It goes on until the flag that the test writes, so that a record follows those that were dropped.
FLOOD = """
import os, time
while not os.path.exists("/tmp/enough"):
    for _ in range(200):
        os.setuid(0)
    time.sleep(0.02)
"""


def engine_of(cell):
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"/{cell.id}/engine" in (process / "cgroup").read_text() and "python" in (process / "comm").read_text():
                return int(process.name)
        except OSError:
            continue
    raise AssertionError("the cell has no engine")


async def until(box, kind, **fields):
    with anyio.fail_after(120):
        while not box.of(kind, **fields):
            await anyio.sleep(0.2)
            box.look()


async def stall(isolation, sensor):
    async with watched_cell(isolation) as box:
        await box.cell.write_file("/tmp/flood.py", FLOOD.encode())
        await box.sh("python3 -IS /tmp/flood.py >/dev/null 2>&1 &")
        os.kill(engine := engine_of(box.cell), signal.SIGSTOP)
        try:
            await until(box, "trigger", trigger="sensor_loss")
            assert box.of("sensor.lost", sensor="heartbeat")[0].ring == "warden"
        finally:
            os.kill(engine, signal.SIGCONT)
        await until(box, "sensor.dropped", sensor=sensor)
        assert "fill" in (reason := box.of("sensor.dropped")[0].fields["reason"]) or "full" in reason
        await box.sh("touch /tmp/enough")
        assert box.of("process.exec", argv=["touch", "/tmp/enough"])
        assert (await box.cell._close())["gaps"] >= 2


async def test_a_stalled_engine_is_a_loss_and_what_it_missed_is_counted(home):
    async with anyio.create_task_group() as group:  # side by side, since each waits out the heartbeat
        group.start_soon(stall, "gvisor", "trace")
        group.start_soon(stall, "container", "kernel")


@pytest.mark.parametrize(("path", "words"), [("/etc/passwd", "already there"), ("/scratch/key", "is a tmpfs")])
async def test_a_canary_that_cannot_be_planted_stops_the_start(home, path, words):
    spec = lone_service(mounts=(Mount(kind="tmpfs", target="/scratch"),))
    with pytest.raises(stockade.StockadeError, match=f"The canary {path} cannot be planted.*{words}"):
        async with watched_cell("container", spec, canaries=[path]):
            pass


@pytest.mark.slow
@pytest.mark.parametrize("shared", [(), ("pid",)])
async def test_a_privileged_service_is_followed_into_namespaces_of_its_own(home, shared):
    permit = ["privileged", "host_namespaces"]
    async with watched_cell(
        "vm", lone_service(privileged=True, host_namespaces=shared), microvm={"permit": permit}
    ) as box:
        assert await box.sh("unshare --pid --fork --mount-proc sh -c 'echo $$'; true") == "1\n"
        [_, unshare, inner] = box.of("process.exec")
        assert inner.fields["parent"] == unshare.fields["pid"]
        assert box.of("resource.create", resource="namespace", detail="mount, pid", allowed=True)
        assert box.of("resource.create", resource="mount", detail="/proc", allowed=True)


def test_a_link_in_an_image_cannot_lead_a_canary_onto_the_host(warden, tmp_path):
    outside, root = tmp_path / "outside", tmp_path / "root"
    outside.mkdir()
    (inside := root / outside.relative_to("/")).mkdir(parents=True)
    (root / "link").symlink_to(outside)
    Tree("box", 0, {"/": root}).plant("/link/key", b"fake")
    assert (inside / "key").read_bytes() == b"fake"
    assert not list(outside.iterdir())


@pytest.mark.slow
def test_more_cells_than_one_user_may_have_notification_groups(warden):
    groups = [fanotify.Group(0, 3_000_000_000 + number // 2) for number in range(140)]
    assert len({group.fd for group in groups}) == 140
    assert os.geteuid() == 0
    for group in groups:
        group.close()


@pytest.mark.parametrize("content", [b"", b"not type information" * 9])
def test_a_kernel_that_does_not_describe_itself_is_named(tmp_path, content):
    (tmp_path / "vmlinux").write_bytes(content)
    with pytest.raises(OSError, match="vmlinux does not describe"):
        kernel_layout(tmp_path / "vmlinux")
