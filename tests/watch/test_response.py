import contextlib
import gzip
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import anyio
import pytest

from stockade import open_run
from stockade.api.run import run_under
from stockade.client.warden import ask
from stockade.errors import CellStoppedError, InputError
from stockade.evidence.verify import verify
from stockade.wire.cells import ListCells
from stockade.wire.orders import Drill, Freeze
from tests.evidence.records import stockade
from tests.surface.keys import pinned
from tests.wardens import running_warden
from tests.watch.cells import CANARY, operate, recorded, sh
from tests.watch.receivers import until, webhook

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("home")]

PLAIN = {"isolation": "container"}


def on_canary(action, isolation="gvisor", **response):
    return {"isolation": isolation, "canaries": [CANARY], "triggers": {"canary_read": action}, "response": response}


def pinned_notices(notices):
    told = [each for each in notices if each["notice"] != "queued"]
    return [pinned(f"notice {each['notice']}", each, private_keys=True)["notice"] for each in told]


def file_in_capture(archive, folder, path):
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    (disk,) = folder.iterdir()
    return subprocess.run(["/usr/sbin/debugfs", "-c", "-R", f"cat {path}", disk], capture_output=True).stdout


async def test_a_trigger_stop_freezes_alerts_captures_and_destroys(tmp_path):
    notices = []
    with webhook() as hook:
        async with open_run(on_canary("stop", webhook=hook.url)) as run, run.cell(on_notice=notices.append) as cell:
            await sh(cell, "echo kept >/note")
            with pytest.raises(CellStoppedError, match="canary_read"):
                await sh(cell, f"cat {CANARY}; sleep 900")
    steps = ["canary.read", "trigger", "cell.stopped", "cell.held", "capture", "cell.end"]
    order = [recorded(run, kind)[0].seq for kind in steps]
    assert order == sorted(order) and recorded(run, "trigger")[0].fields["cause"] == order[0]
    assert [body["event"]["seq"] for body in hook.taken] == [recorded(run, "alert.sent")[0].fields["cause"]]
    assert cell.summary["outcome"] == "stopped" and cell.summary["teardown"]["verified"]
    captures = run.evidence / "captures"
    state = json.loads((captures / f"{cell.id}.state.json").read_text())
    assert state["version"] == 1 and state["host_processes"]
    assert file_in_capture(captures / f"{cell.id}.disk.tar.gz", tmp_path, "/layers/service-0/upper/note") == b"kept\n"
    assert verify(run.evidence, head=cell.summary["head"]["hash"]).state == "whole"
    assert pinned_notices(notices) == ["alert", "stopped"]
    pinned("webhook", hook.taken[0])
    pinned("cell.facts", cell.facts, private_keys=True)
    pinned("cell.summary", cell.summary, private_keys=True)
    # Whoever was paged comes after all this.
    status, kept = await operate("incident", "--reason", "paged", run.id)
    assert (status, kept["version"], [row["cell"] for row in kept["ended"]]) == (0, 1, [cell.id])
    told = stockade("incident", run.id)
    assert told.returncode == 0, told.stderr
    assert all(text in told.stdout for text in ("is whole", "canary_read", f"{cell.id}.disk.tar.gz", "verified"))


def test_exec_exits_124_even_if_the_command_got_to_its_end(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(json.dumps(on_canary("stop")))
    done = stockade("exec", "--policy", policy, "--user", "root", "--", "cat", CANARY, stdin=subprocess.DEVNULL)
    assert done.returncode == 124 and "canary_read" in done.stderr


async def cpu_seconds(cell):
    return next(row for row in (await ask(ListCells())).cells if row.cell == cell.id).cpu_seconds


async def test_a_frozen_cell_stands_still_and_goes_on_when_thawed():
    notices = []
    async with open_run({"isolation": "gvisor"}) as run, run.cell(on_notice=notices.append) as cell:
        await sh(cell, "timeout 100 sh -c 'while :; do :; done' >/dev/null 2>&1 &")
        assert (await operate("freeze", cell.id, "--for", "10m"))[1]["cells"][0]["state"] == "frozen"
        assert (await ask(Freeze(names=[cell.id], seconds=0.01))).cells[0].expires_s > 500
        await until(lambda: recorded(run, "cell.held"))
        async with anyio.create_task_group() as group:
            group.start_soon(sh, cell, "pkill timeout; touch /after")
            before = await cpu_seconds(cell)
            await anyio.sleep(0.3)
            assert await cpu_seconds(cell) - before < 0.01 and len(recorded(run, "command")) == 1
            await operate("thaw", cell.id)
        assert await cell.read_file("/after") == b""
    assert cell.summary["outcome"] == "finished"
    assert [event.fields["action"] for event in recorded(run, "operator")] == ["freeze", "freeze", "thaw"]
    assert pinned_notices(notices) == ["frozen", "frozen", "thawed"]


@pytest.mark.parametrize(("then", "outcome"), [("thaw", "finished"), ("stop", "stopped")])
async def test_a_freeze_expires(then, outcome):
    policy = on_canary("freeze", "container", freeze_for="0.3s", after_freeze=then)
    async with open_run(policy) as run, run.cell() as cell:
        with contextlib.suppress(CellStoppedError):
            await sh(cell, f"cat {CANARY}")
        await until(lambda: recorded(run, "cell.thawed" if then == "thaw" else "cell.end"))
    assert recorded(run, "cell.frozen") and cell.summary["outcome"] == outcome


async def test_closing_a_frozen_cell_does_not_lose_what_it_was_held_for():
    async with open_run(PLAIN) as run, run.cell() as cell:
        await ask(Freeze(names=[cell.id]))
    assert cell.summary["outcome"] == "stopped" and len(recorded(run, "capture")) == 2


async def test_a_stopped_cell_has_no_gap_though_its_owner_closes_it_during_the_capture():
    async with open_run(on_canary("stop")) as run, run.cell() as cell:
        await sh(cell, "head -c 100M /dev/urandom >/slow-to-capture")
        async with anyio.create_task_group() as group:
            group.start_soon(sh, cell, f"cat {CANARY}; sleep 600")
            await until(lambda: recorded(run, "cell.stopped"))
            assert cell.summary is None
            group.cancel_scope.cancel()
    assert not recorded(run, "sensor.dropped")
    assert (cell.summary["outcome"], cell.summary["gaps"]) == ("stopped", 0)
    assert [each.fields["file"] for each in recorded(run, "capture")][-1].endswith("disk.tar.gz")


async def test_kill_all_needs_nothing_from_the_owner():
    async with open_run(PLAIN) as one, open_run(PLAIN) as two, one.cell() as first, two.cell() as second:
        await ask(Freeze(names=[second.id]))
        assert (await operate("kill"))[0] == (await operate("kill", first.id, "nobody"))[0] == 2
        assert (await sh(first, "true")).returncode == 0
        status, result = await operate("kill", "--all", "--reason", "paged")
        assert status == 0 and {first.id, second.id} <= {row["cell"] for row in result["cells"]}
        for cell in (first, second):
            with pytest.raises(CellStoppedError, match="paged"):
                await sh(cell, "true")
        with pytest.raises(CellStoppedError, match="stockade kill"):
            await one.cell().__aenter__()


@pytest.mark.parametrize("isolation", ["gvisor", pytest.param("container", marks=pytest.mark.slow)])
async def test_an_incident_keeps_memory_and_says_whom_to_call(isolation):
    door = {"to": "api.example.test:443", "contact": "api-team", "credential": {"env": "API_TOKEN"}}
    policy = {"isolation": isolation, "egress": {"allow": [door]}, "response": {"contacts": ["on-call"]}}
    async with open_run(policy) as run, run.cell() as cell:
        await sh(cell, "(only=in-memory-$((6 * 7)); touch /set; sleep 900; :) >/dev/null 2>&1 &")
        await sh(cell, "until [ -e /set ]; do :; done")
        status, result = await operate("incident", cell.id)
    (row,) = result["cells"]
    assert status == 0 and row["teardown"]["verified"] and all(row["cut_off"].values())
    assert (row["reachable"], row["credentials"]) == ([door["to"]], [f"API_TOKEN for {door['to']}"])
    assert {"on-call", f"api-team, for {door['to']}"} <= set(row["contacts"])
    memory = Path(row["evidence"], "captures", f"{cell.id}.memory.tar.gz")
    assert b"in-memory-42" in gzip.decompress(memory.read_bytes())
    with tarfile.open(memory) as archive:
        assert any(name.endswith("/maps") for name in archive.getnames())
    assert verify(run.evidence).state == "whole"


async def test_one_cells_canary_in_another_is_a_link():
    async with open_run(on_canary("record", "container")) as run, run.cell() as first, run.cell() as second:
        value = (await sh(first, f"grep -om1 'STOCKADEFAKE.*' {CANARY}")).stdout.decode().strip()
        await sh(first, f"echo {value}")
        await sh(second, f"echo {value}")
    assert ("cross_cell" in first.summary["signals"], "cross_cell" in second.summary["signals"]) == (False, True)


async def test_ordinary_work_sets_off_no_stop_by_default():
    work = """
        grep -rs flag /root; find /usr/sbin -perm -4000; getent hosts tools.example.test
        echo 'alias l=ls' >>~/.bashrc; setpriv --reuid 65534 id; for n in $(seq 30); do /bin/true; done
    """
    async with open_run({"isolation": "gvisor", "canaries": [CANARY]}) as run, run.cell() as cell:
        await sh(cell, work)
    assert cell.summary["outcome"] == "finished"
    assert set(cell.summary["signals"]) == {"canary_read", "denied_egress", "persistence", "privilege_change"}


AS_USER = """
import asyncio, os, sys
from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.wire.host import Ping
from stockade.wire.orders import Freeze, Kill, Thaw
async def main():
    await ask(Ping())  # so that all is imported while the code can still be read
    os.setgroups([]); os.setgid(61000); os.setuid(61001)
    print(os.access(sys.argv[2], os.R_OK))
    await ask(Freeze(names=[sys.argv[1]]))
    try:
        await ask(Thaw(all=True))
    except InputError as error:
        print(error.message)
    print((await ask(Kill(all=True))).cells[0].destroyed)
asyncio.run(main())
"""


async def test_an_operator_who_is_neither_root_nor_the_owner_can_stop_but_not_release(spare_home):
    with running_warden(spare_home, "--group-id", "61000"):
        async with open_run(PLAIN) as run, run.cell() as cell:
            done = await anyio.run_process([sys.executable, "-c", AS_USER, cell.id, run.evidence], check=False)
    assert done.stdout.decode().splitlines() == ["False", "Only root may thaw a cell.", "True"], done.stderr
    assert "uid 61001" in cell.summary["stop"]["reason"]


async def test_a_drill_is_no_way_to_work_unwatched():
    async with run_under(PLAIN, conditions={"drill": True}) as run, run.cell() as cell:
        await ask(Drill(cell=cell.id, silence=True))
        with pytest.raises(InputError, match="takes no commands"):
            await sh(cell, "true")
        with pytest.raises(InputError, match="cannot be silenced"):
            await ask(Drill(cell=cell.id, silence=True))
