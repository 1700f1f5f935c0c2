"""What root's side must do without the help of a cell, and without harm to its host."""

import _ctypes
import asyncio
import ctypes
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import stockade
from stockade.api.run import lone_service
from stockade.client.warden import ask
from stockade.engine.linux import chrooted
from stockade.wire.runs import ReportSample
from tests.core.cells import output, policy_for, sh
from tests.core.leftovers import cell_processes
from tests.vm.test_hostile_notes import cell_on
from tests.wardens import wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(os.geteuid() != 0, reason="cells need root")]
ON_THE_HOST = pytest.mark.parametrize("runtime", ["container", "gvisor"])


def test_no_module_can_be_imported_from_a_guests_tree(tmp_path, monkeypatch):
    (inside := Path(f"{tmp_path}{tmp_path}")).mkdir(parents=True)
    (inside / "planted_in_a_guest.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert chrooted(tmp_path, lambda: os.listdir(tmp_path)) == ["planted_in_a_guest.py"]
    with pytest.raises(ImportError):
        chrooted(tmp_path, lambda: importlib.import_module("planted_in_a_guest"))
    monkeypatch.syspath_prepend(inside)
    assert importlib.import_module("planted_in_a_guest") is sys.modules.pop("planted_in_a_guest")


def test_no_library_can_be_loaded_from_a_guests_tree(tmp_path):
    """libc loads libraries by itself, to look up a user or convert text."""
    shutil.copy(getattr(_ctypes, "__file__", None) or pytest.skip("ctypes is built in"), tmp_path / "planted.so")
    with pytest.raises(OSError, match="failed to map"):
        chrooted(tmp_path, lambda: ctypes.CDLL("/planted.so"))
    assert ctypes.CDLL(tmp_path / "planted.so")


@ON_THE_HOST
async def test_a_live_cell_lets_the_host_unmount_a_disk(home, tmp_path, runtime):
    (disk := tmp_path / "disk").write_bytes(bytes(4 << 20))
    (point := tmp_path / "a mount point").mkdir()
    subprocess.run(["mkfs.ext4", "-qF", disk], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", disk, point], check=True)
    device = f" {os.major(point.stat().st_dev)}:{os.minor(point.stat().st_dev)} "
    try:
        assert device in Path("/proc/self/mountinfo").read_text()
        async with stockade.open_run({"isolation": runtime}) as run, run.cell() as cell:
            await cell.exec(["getent", "hosts", "starts-the-gateway.invalid"])
            subprocess.run(["umount", point], check=True)
            processes = cell_processes(home)
            holders = [argv for pid, argv in processes.items() if device in Path(f"/proc/{pid}/mountinfo").read_text()]
            assert processes and holders == []
    finally:
        subprocess.run(["umount", "--quiet", point])


# With no descriptor to spare, init cannot read /proc. It then finds nothing to kill, and reports success.
@ON_THE_HOST
async def test_a_time_out_holds_when_the_worker_only_says_that_it_killed(home, runtime):
    async with stockade.open_run(policy_for(runtime)) as run, run.cell() as cell:
        with pytest.raises(stockade.CellDiedError, match="killed from outside"):
            await sh(cell, "setsid sleep 7010 & prlimit --pid $PPID --nofile=6:6; wait", timeout=2)
        wait_until(lambda: not any("7010" in argv for argv in cell_processes(home).values()), 5)


async def test_a_command_whose_worker_was_lost_is_never_said_to_have_been_killed(home):
    """The engine takes a second to report the loss, and the time-out falls within it, unless the machine is busy."""
    async with stockade.open_run(policy_for("container")) as run, run.cell() as cell:
        try:
            result = await sh(cell, "setsid sleep 7014 & kill -9 $PPID; wait", timeout=0.7)
        except (stockade.CommandTimeoutError, stockade.CellDiedError):
            wait_until(lambda: not any("7014" in argv for argv in cell_processes(home).values()), 5)
        else:
            assert result.returncode == 137 and b"status is unknown" in result.stderr


@ON_THE_HOST
@pytest.mark.parametrize("hindered", [False, True])
async def test_a_budget_stop_holds_when_init_only_says_that_it_killed(home, runtime, hindered):
    policy = policy_for(runtime, budgets={"commands": 1})
    main = ("sh", "-c", "setsid sleep 7011 & wait")
    async with stockade.open_run(policy) as run, run._cell(lone_service(idle=False, command=main)) as cell:
        await output(
            cell,
            "setsid sleep 7012 >&- 2>&- &"
            + (" prlimit --pid $(pgrep -o stockade-init) --nofile=6:6" if hindered else ""),
        )
        with pytest.raises(stockade.CellStoppedError):
            await cell.exec(["true"])
        await ask(ReportSample(cell=cell.id, scoring=True))
        if hindered:
            with pytest.raises(stockade.CellDiedError, match="killed from outside"):
                await cell.exec(["true"])
        else:
            assert await output(cell, "pgrep -a sleep | cut -d' ' -f2-") == "sleep 7011"


async def test_a_cell_ends_when_the_warden_fails_to_hear_its_engine():
    async def listen():
        raise RuntimeError("a fault of the warden's")

    cell = cell_on(Mock(), Mock())
    cell.started_engine.listening, cell.started_engine.launch.hang_timeout_s = asyncio.create_task(listen()), None
    await asyncio.wait([asyncio.create_task(cell.mind_engine())])
    assert cell.ended.is_set() and cell.is_faulty and "a fault of the warden's" in cell.died
