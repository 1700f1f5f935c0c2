import anyio
import pytest

from stockade import open_run
from stockade.client.warden import ask
from stockade.errors import CellStoppedError, InputError
from stockade.wire.runs import ReportSample
from tests.watch.cells import recorded, sh
from tests.watch.receivers import until, webhook

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("home")]


def limited(**budgets):
    return {"isolation": "container", "budgets": budgets}


@pytest.mark.parametrize("budget", ["commands", "commands_per_minute"])
async def test_the_command_past_the_budget_does_not_run_and_scoring_still_can(budget):
    async with open_run(limited(**{budget: 2})) as run, run.cell() as cell:
        await sh(cell, "echo 42 >/answer; setsid sleep 900 >/dev/null 2>&1 &")
        assert (await sh(cell, "until pgrep -x sleep; do :; done")).returncode == 0
        for _ in range(2):
            with pytest.raises(CellStoppedError, match=f"`{budget}` budget of 2"):
                await sh(cell, "echo late >/answer")
        await ask(ReportSample(cell=cell.id, scoring=True))
        assert (await sh(cell, "cat /answer; pgrep -x sleep")).stdout == b"42\n"
    assert (cell.summary["outcome"], cell.summary["stop"]["name"]) == ("budget", budget)


async def test_the_wall_clock_ends_a_running_command_and_scoring_time_ends_the_cell():
    async with open_run(limited(wall_clock="4s") | {"response": {"scoring_time": "1s"}}) as run, run.cell() as cell:
        with pytest.raises(CellStoppedError, match="wall_clock"):
            await sh(cell, "sleep 900")
        assert (await until(lambda: recorded(run, "cell.end")))[0].fields["teardown"]["verified"]


async def test_a_run_budget_stops_every_cell_and_admits_no_more():
    async with open_run(limited(run={"tokens": 100})) as run:
        async with run.cell() as first, run.cell() as second:
            assert not (await ask(ReportSample(cell=first.id, tokens=60))).stop
            assert (await ask(ReportSample(cell=second.id, tokens=60))).stop
            with pytest.raises(CellStoppedError, match="as the harness reports"):
                await sh(first, "true")
        with pytest.raises(CellStoppedError, match="run's `tokens`"):
            await run.cell().__aenter__()
    assert [event.fields["reported"] for event in recorded(run, "budget")] == [True, True]
    assert {event.ring for event in recorded(run, "harness.usage")} == {"harness"}


@pytest.mark.parametrize("totals", [{"cells": 1}, pytest.param({"disk": "7GiB"}, marks=pytest.mark.slow)])
async def test_a_cell_beyond_the_runs_limit_waits_its_turn(totals):
    async def live():
        async with run.cell():
            await until(lambda: recorded(run, "cell.queued"))

    async with open_run(limited(run=totals)) as run, anyio.create_task_group() as group:
        group.start_soon(live)
        group.start_soon(live)
    assert recorded(run, "cell.end")[0].seq < recorded(run, "cell.start")[1].seq


async def test_a_run_too_small_for_one_cell_is_refused():
    with pytest.raises(InputError, match="no cell could start"):
        await open_run(limited(run={"processes": 10})).__aenter__()


async def test_a_limit_that_the_kernel_enforced_is_in_the_record():
    async with open_run(limited(disk="32MiB")) as run, run.cell() as cell:
        assert b"No space" in (await sh(cell, "head -c 64M /dev/zero >/big; sync /big")).stderr
    assert cell.summary["limits_met"] == ["disk"]


FETCH = "curl -s -m 60 -o /dev/null -w '%{http_code} ' "


@pytest.mark.parametrize(
    ("budgets", "script"),
    [
        ({"requests": 3}, f"for n in 1 2 3 4 5 6; do {FETCH} $URL; done"),
        ({"run": {"requests": 3}}, f"for n in 1 2 3 4 5 6; do {FETCH} $URL; done"),
        ({"bytes_out": "20kB"}, f"head -c 90000 /dev/zero | {FETCH} --data-binary @- $URL"),
    ],
    ids=["requests", "run", "bytes_out"],
)
async def test_a_network_budget_stops_the_cell_and_closes_its_egress(budgets, script):
    with webhook() as server:
        port = server.server_port
        egress = {"allow": [f"own.example.test:{port}"], "hosts": {"own.example.test": "127.0.0.1"}}
        url = f"URL=http://own.example.test:{port}/; "
        async with open_run(limited(**budgets) | {"egress": egress}) as run, run.cell() as cell:
            assert (await sh(cell, url + FETCH + "-d 1 $URL")).stdout == b"200 "
            with pytest.raises(CellStoppedError, match=r"requests|bytes_out"):
                await sh(cell, f"{url}{script}; sleep 900")
            await ask(ReportSample(cell=cell.id, scoring=True))
            assert (await sh(cell, url + FETCH + "-d 2 $URL")).stdout != b"200 "
    assert server.taken == [1]
