"""What holds for a whole run holds across its nodes."""

import json

import anyio
import pytest

import stockade
from stockade.client.known_hosts import KnownHost
from stockade.evidence.folder import read_events
from stockade.evidence.holds import read_hold
from tests.cluster.cells import a_cell_on_each_node, hears, node_of, one_to_a_node, stockade_says, until
from tests.cluster.kubernetes import NAMESPACE
from tests.core.cells import output

pytestmark = pytest.mark.anyio
SHARED_S = 4  # several times what it takes


def triggers_of(cell):
    events = read_events(cell._kept.folder)
    return [each.fields["trigger"] for each in events if each.kind == "trigger" and each.cell == cell.id]


async def test_a_runs_total_is_spent_by_all_its_nodes_together(cluster):
    async with a_cell_on_each_node(budgets={"run": {"commands": 10}}) as (run, *cells):
        for cell in cells * 5:
            assert await output(cell, "echo within") == "within"
        await anyio.sleep(SHARED_S)
        with pytest.raises(stockade.CellStoppedError, match="the run's `commands` budget of 10"):
            await cells[0].exec(["true"])
        await until(lambda: any(each.kind == "budget" for each in read_events(cells[1]._kept.folder)))
        await cells[1]._close()
        with pytest.raises(stockade.CellStoppedError, match="`commands` budget"):
            await run.cell().__aenter__()
    assert [cell.summary["outcome"] for cell in cells] == ["budget", "budget"]


async def test_a_runs_cap_on_live_cells_counts_every_node(cluster):
    alive, most = set(), []
    async with stockade.open_run({"isolation": "container", "budgets": {"run": {"cells": 1}}}) as run:

        async def live():
            async with run.cell() as cell:
                alive.add(cell)
                await anyio.sleep(SHARED_S)
                most.append(len(alive))
                alive.remove(cell)

        async with anyio.create_task_group() as group:
            group.start_soon(live)
            group.start_soon(live)
    assert most == [1, 1]


@pytest.mark.parametrize("pause_s", [SHARED_S, 0])
async def test_a_name_that_two_samples_try_is_a_signal_though_they_are_on_different_nodes(cluster, pause_s):
    async with a_cell_on_each_node() as (_, *cells):
        for cell in cells:
            await cell.exec(["getent", "hosts", f"only-{cell.id}.decoy.test"])
        await anyio.sleep(SHARED_S)
        assert {trigger for cell in cells for trigger in triggers_of(cell)} == {"denied_egress"}
        for cell in cells:
            await cell.exec(["getent", "hosts", "meeting-place.decoy.test"])
            await anyio.sleep(pause_s)
        await until(lambda: any("cross_cell" in triggers_of(cell) for cell in cells))
    assert sum(cell.summary["signals"].get("cross_cell", 0) for cell in cells) == 1


async def test_a_canary_from_another_node_is_a_breach_that_takes_its_finder_out_of_use(cluster, capsys, monkeypatch):
    struck, policy = cluster.nodes["node-b"], {"canaries": ["/secret"], "triggers": {"canary_read": "record"}}
    async with a_cell_on_each_node(**policy) as (run, one, other):
        await anyio.sleep(SHARED_S)
        await other.exec(["echo", await output(one, "cat /secret", user="root")])
        await other._close()
        assert f"Held the canary /secret of cell {one.id}" in KnownHost(struck.url).held().reason
        assert read_hold(struck.home) and not KnownHost(cluster.nodes["node-a"].url).held()
        async with anyio.create_task_group() as group:

            async def make_room():
                await until(hears(capsys, f"{struck.url} is passed over. {struck.url} is out of use"))
                await one._close()

            group.start_soon(make_room)
            async with run.cell() as after:
                assert node_of(after) == "node-a"
    assert (await stockade_says("hosts"))[0] == 1
    assert (await stockade_says("hosts", "clear", struck.url))[0] == 2  # which takes an operator
    assert read_hold(struck.home)
    assert (await stockade_says("hosts", "clear", f"k8s://operator/{NAMESPACE}:node-b"))[0] == 0
    assert not read_hold(struck.home)
    assert (await stockade_says("hosts", "clear", struck.url))[0] == 0
    async with a_cell_on_each_node():
        pass


@pytest.mark.parametrize("action", ["kill", "incident"])
async def test_naming_one_part_of_a_run_stops_it_on_every_node(cluster, action):
    async with a_cell_on_each_node() as (run, *cells):
        status, printed = await stockade_says(action, run.id, "--json")
        rows = json.loads(printed)["cells"]
        assert (status, {row["cell"] for row in rows}) == (0, {cell.id for cell in cells})
        for cell in cells:
            with pytest.raises(stockade.CellStoppedError, match=f"stockade {action}"):
                await cell.exec(["true"])
    if action == "incident":
        assert {row["evidence"] for row in rows} == {str(cell._kept.folder) for cell in cells}


async def test_a_killed_run_starts_no_cell_on_a_node_that_it_had_not_reached(cluster):
    cluster.kubectl("cordon", "node-b")
    try:
        async with stockade.open_run(one_to_a_node()) as run:
            async with run.cell():
                assert (await stockade_says("kill", "--all"))[0] == 0
            cluster.kubectl("uncordon", "node-b")
            cluster.kubectl("cordon", "node-a")
            with pytest.raises(stockade.CellStoppedError, match="an operator ran `stockade kill`"):
                await run.cell().__aenter__()
    finally:
        cluster.kubectl("uncordon", *cluster.nodes)
