import contextlib
import os
import shutil
import subprocess

import pytest

from stockade import open_run
from stockade.errors import CellStoppedError, HostError
from stockade.evidence.verify import verify
from tests.wardens import running_warden
from tests.watch.cells import CANARY, recorded, sh
from tests.watch.receivers import until, webhook

pytestmark = pytest.mark.anyio

PLAIN = {"isolation": "container"}


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "evidence", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with pytest.raises(OSError, match="No space"), (folder / "ballast").open("wb", buffering=0) as file:
        for _ in range(1000):
            file.write(bytes(4096))


async def test_a_full_disk_stops_the_cells_and_the_record_says_why(spare_home):
    with small_disk(spare_home.evidence), running_warden(spare_home):
        async with open_run(PLAIN) as run, run.cell() as cell:
            assert (await sh(cell, "true")).returncode == 0
            fill(spare_home.evidence)
            with pytest.raises(CellStoppedError, match="No space left"):
                await sh(cell, "sleep 900")
            with pytest.raises(HostError, match="evidence cannot be kept"):
                await run.cell().__aenter__()
        assert recorded(run, "cell.stopped")[0].fields["by"] == "fault" and cell.summary["gaps"]
        assert verify(run.evidence).state == "whole"
        fill(spare_home.evidence)
        with pytest.raises(HostError, match="No space left"):
            await open_run(PLAIN).__aenter__()


async def test_a_record_that_was_removed_stops_the_cells_and_still_alerts(home):
    with webhook() as hook:
        async with open_run(PLAIN | {"response": {"webhook": hook.url}}) as run, run.cell() as cell:
            os.rename(run.evidence, gone := run.evidence.with_name("gone"))
            shutil.rmtree(gone)
            with pytest.raises(CellStoppedError, match="evidence cannot be kept"):
                await sh(cell, "sleep 900")
        await until(lambda: hook.taken)
    assert hook.taken[0]["event"]["fields"]["by"] == "fault"


async def test_a_killed_warden_leaves_the_record_unsealed_with_nothing_lost(spare_home):
    with running_warden(spare_home) as warden, pytest.raises(HostError):
        async with open_run(PLAIN) as run, run.cell() as cell:
            await sh(cell, "echo last")
            warden.kill()
    with running_warden(spare_home):  # which sweeps up
        assert verify(run.evidence).state == "unsealed"
    assert recorded(run, "command")[0].fields["argv"][-1] == "echo last"


async def test_a_flood_is_bounded_and_counted_and_hides_no_trigger(home):
    policy = PLAIN | {"budgets": {"evidence": "64KiB"}, "canaries": [CANARY], "triggers": {"canary_read": "stop"}}
    async with open_run(policy) as run, run.cell() as cell:
        await sh(cell, "head -c 150000 /dev/urandom | base64 -w 600 | xargs -n 1 /bin/true")
        with pytest.raises(CellStoppedError):
            await sh(cell, f"cat {CANARY}; sleep 900")
    dropped = sum(event.fields["counts"].get("process.exec", 0) for event in recorded(run, "dropped"))
    assert dropped and dropped + len(recorded(run, "process.exec")) == cell.summary["counts"]["process.exec"] > 300
    assert recorded(run, "canary.read") and cell.summary["gaps"]
    assert (run.evidence / "events.jsonl").stat().st_size < 100_000


async def test_a_teardown_that_fails_raises_an_alert(spare_home):
    with webhook() as hook, running_warden(spare_home):
        async with open_run(PLAIN | {"response": {"webhook": hook.url}}) as run:
            async with run.cell():
                pass
            with contextlib.ExitStack() as mounts:
                async with run.cell() as cell:
                    mounts.enter_context(small_disk(spare_home.cells / cell.id / "in-the-way"))
    assert not cell.summary["teardown"]["verified"]
    (alert,) = hook.taken
    assert "teardown.failed" in alert["text"] and alert["event"]["cell"] == cell.id
    assert any("in-the-way" in each for each in alert["event"]["fields"]["survivors"])
