"""What happens when two things meet: a close and an open, a freeze and a cancel, a command and its leftovers."""

import contextlib
import os
import random
from pathlib import Path

import anyio
import pytest

import stockade
from stockade.api.run import Run, lone_service
from stockade.client.warden import ask
from stockade.spec.cell.cell import CellSpec, Mount
from stockade.wire.host import Ping
from stockade.wire.orders import Freeze, Thaw
from tests.core.cells import output, sh
from tests.core.leftovers import leftovers

pytestmark = pytest.mark.anyio
CONTAINER = {"isolation": "container"}


async def test_no_cell_opens_in_a_run_that_is_closing(home):
    run, late = await Run._open(CONTAINER), []
    await run._start(lone_service())

    async def open_late(delay_s):
        await anyio.sleep(delay_s)
        with contextlib.suppress(stockade.StockadeError):
            late.append(await run._start(lone_service()))

    async with anyio.create_task_group() as group:
        group.start_soon(run._close)
        for step in range(8):
            group.start_soon(open_late, step * 0.005)
    assert (late, leftovers(home)) == ([], [])


async def test_cancelled_starts_leave_no_namespace_in_the_warden(home):
    descriptors = Path(f"/proc/{(await ask(Ping())).pid}/fd")
    chance = random.Random(0)
    async with stockade.open_run(CONTAINER) as run:
        for _ in range(30):
            with anyio.move_on_after(chance.uniform(0.002, 0.02)):
                await run._start(lone_service())
    held = [os.path.realpath(path) for path in descriptors.iterdir()]
    assert ([name for name in held if "net:[" in name], leftovers(home)) == ([], [])


@pytest.mark.slow
async def test_cancelling_a_command_does_not_destroy_a_frozen_cell(home):
    async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
        async with anyio.create_task_group() as group:
            group.start_soon(sh, cell, "touch /begun; sleep 600")
            await sh(cell, "until [ -e /begun ]; do sleep 0.05; done")
            await ask(Freeze(names=[cell.id]))
            group.cancel_scope.cancel()
        await anyio.sleep(12)  # longer than a worker has to confirm a kill
        await ask(Thaw(names=[cell.id]))
        assert await output(cell, "echo alive") == "alive"


async def test_output_that_trails_its_command_arrives(home):
    async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
        assert (await cell.exec(["bash", "-c", "exec > >(sleep 0.1; cat); echo late"])).stdout == b"late\n"
        with pytest.raises(ValueError, match="surrogates"):
            await cell.exec(["echo", "\ud83d"])


async def test_an_out_of_memory_kill_is_laid_at_the_right_command(home):
    async with stockade.open_run(CONTAINER | {"budgets": {"memory": "100MiB"}}) as run, run.cell() as cell:
        assert b"ran out of memory" in (await sh(cell, "python3 -c 'b\"x\" * (300 << 20)'; true")).stderr
        assert (await sh(cell, "false")).stderr == b""


async def test_a_restart_takes_the_old_processes_away(home):
    main = ("sh", "-c", "echo >>/runs; setsid sleep 7006 & [ $(wc -l </runs) = 2 ] && touch /settled && wait")
    async with (
        stockade.open_run(CONTAINER) as run,
        run._cell(lone_service(idle=False, command=main, restart="always")) as cell,
    ):
        await sh(cell, "until [ -e /settled ]; do sleep 0.05; done", timeout=60)
        assert int(await output(cell, "pgrep -cf '^(setsid )?sleep 7006' || true")) <= 1


async def test_a_volume_is_filled_before_any_service_can_touch_it(home):
    def service(name, target, **fields):
        return lone_service(
            name=name, networks=(), mounts=(Mount(kind="volume", source="v", target=target),), **fields
        ).services[0]

    first = service("first", "/data", idle=False, command=("test", "-e", "/data/.bashrc"))
    later = service("later", "/etc/skel", depends_on={"first": "completed"})
    async with stockade.open_run(CONTAINER) as run, run._cell(CellSpec(services=(later, first))) as cell:
        assert ".bashrc" in await output(cell, "ls -A /etc/skel")
