"""What a sweep says of a process that outlived its allocation. It is a `sleep` under the allocation's ids."""

import contextlib
import errno
import gc
import os
import subprocess
import sys

import pytest

from stockade.cell import teardown
from stockade.cell.allocation import IDS_PER_ALLOCATION
from stockade.spec.home import Home
from stockade.warden import ledger as module
from stockade.warden.ledger import Ledger

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(os.geteuid() != 0, reason="allocations need root")]
GONE = {"verified": True, "survivors": [], "failures": []}
LOCK = """
import fcntl, sys
with open(sys.argv[1], "ab") as file:
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(sys.argv[2]))
    print("taken", flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def another_warden_asking_for(allocation):
    """Whether it got the allocation's block of ids, which it holds meanwhile."""
    block = (allocation.id_base - module._FIRST_ID) // IDS_PER_ALLOCATION
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-Sc", LOCK, module._ID_LOCKS, str(block)], **pipes) as process:
        yield process.stdout.readline() == b"taken\n"


def is_free(allocation):
    with another_warden_asking_for(allocation) as taken:
        return taken


@pytest.fixture
async def survived(tmp_path, monkeypatch):
    gc.collect()  # or an earlier test's ledger may close the lock file later, which drops every lock of this process
    monkeypatch.setattr(teardown, "_SETTLE_S", 0)
    ledger = Ledger(Home(tmp_path))
    async with ledger.allocation("a test") as allocation:
        survivor = subprocess.Popen(["sleep", "60"], user=allocation.id_base + 1000, cwd="/")
    with survivor:
        yield ledger, allocation, survivor
        survivor.kill()
    ledger.cgroup.destroy()


@pytest.mark.parametrize("warden_died", [False, True])
async def test_a_survivor_is_reported_and_keeps_its_ids_until_it_has_gone(survived, warden_died):
    ledger, allocation, survivor = survived
    left = GONE | {"verified": False, "survivors": [f"process {survivor.pid}"]}
    assert (allocation.teardown, is_free(allocation)) == (left, False)
    if warden_died:
        ledger._id_locks.close()
        ledger = Ledger(allocation.home)
        assert is_free(allocation)
    assert (await ledger.sweep(), is_free(allocation)) == ({allocation.id: left}, False)
    survivor.kill()
    survivor.wait()
    assert (await ledger.sweep(), is_free(allocation)) == ({allocation.id: GONE}, True)
    assert await ledger.sweep() == {}


async def test_ids_that_another_warden_has_taken_are_neither_searched_nor_called_clean(survived):
    ledger, allocation, theirs = survived
    ledger._id_locks.close()
    ledger = Ledger(allocation.home)
    with another_warden_asking_for(allocation) as taken:
        assert taken
        verdict = (await ledger.sweep())[allocation.id]
        assert (verdict["verified"], verdict["survivors"], theirs.poll()) == (False, [], None)
        assert "another cell has its user ids" in verdict["failures"][0]
        theirs.kill()
        theirs.wait()
    assert await ledger.sweep() == {allocation.id: GONE}


async def test_an_entry_that_was_cut_short_is_swept(tmp_path):
    ledger = Ledger(home := Home(tmp_path))
    (home.ledger / "0123456789ab.json").write_text('{"version": 1, "lab')
    assert await ledger.sweep() == {"0123456789ab": GONE}
    assert await ledger.sweep() == {}


@pytest.mark.parametrize("entry", ['{"version": 2, "id_base": 1073741824}', '{"version": 1}', "[]"])
async def test_an_entry_that_cannot_be_understood_is_kept_and_not_called_clean(tmp_path, entry):
    ledger = Ledger(home := Home(tmp_path))
    (path := home.ledger / "0123456789ab.json").write_text(entry)
    (verdict,) = (await ledger.sweep()).values()
    assert not verdict["verified"] and str(path) in verdict["failures"][0] and path.exists()


@pytest.mark.parametrize("step", ["_mounts", "_processes", "_loop_devices"])
async def test_a_search_that_fails_still_gives_the_verdict_that_ends_a_cells_record(tmp_path, monkeypatch, step):
    def fail(allocation):
        raise OSError(errno.EMFILE, "Too many open files")

    ledger = Ledger(Home(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(teardown, step, fail)
        async with ledger.allocation("a test") as allocation:
            pass
    assert not allocation.teardown["verified"] and "Too many open files" in allocation.teardown["failures"][-1]
    assert not is_free(allocation) and await ledger.sweep() == {allocation.id: GONE}
    ledger.cgroup.destroy()
