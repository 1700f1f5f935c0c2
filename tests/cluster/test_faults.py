"""Links that stall, are cut or are long, and nodes and wardens that are killed, in mid-run."""

import contextlib
import json
import time

import anyio
import pytest
from inspect_ai.util import sandbox

import stockade
from stockade.harness.provider import StockadeSandbox
from tests.cluster.cells import a_cell_on_each_node, in_thread, node_of, until
from tests.cluster.kubernetes import NAMESPACE, ROUND_TRIP_S
from tests.core.cells import output
from tests.plan.plans import stockade as stockade_in
from tests.remote.evaluations import SCORES, evaluate, scores_far_and_near, scores_of

LEASE_S = 10


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setenv("STOCKADE_LEASE", f"{LEASE_S}s")


def test_scores_are_the_same_over_a_long_link_and_on_this_machine(cluster, home, tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOST", f"k8s://far/{NAMESPACE}")
    there, here = scores_far_and_near(ROUND_TRIP_S, home, tmp_path, monkeypatch)
    assert there == here == SCORES


@pytest.mark.anyio
async def test_a_short_stall_and_a_blocked_event_loop_kill_nothing(cluster):
    async with a_cell_on_each_node() as (_, *cells):
        with cluster.nodes["node-b"].cut():
            await anyio.sleep(LEASE_S / 8)
        time.sleep(3 * LEASE_S)  # longer than the seats' Job is given
        assert [await output(cell, "echo alive") for cell in cells] == ["alive", "alive"]
        assert len(cluster.listed("pods", "-l=stockade/role=seat")) == 2


@pytest.mark.parametrize("fault", ["link", "warden", "node"])
@pytest.mark.parametrize("name", ["node-a", "node-b"], ids=["the image node", "another"])
def test_a_fault_is_a_sample_error_and_its_retry_elsewhere_scores_as_ever(cluster, tmp_path, fault, name):
    node, struck = cluster.nodes[name], []
    [other] = cluster.nodes.keys() - {name}

    async def strike(state):
        if struck:
            return
        struck.append(node_of(sandbox().as_type(StockadeSandbox).cell))
        assert node.leftovers()
        cluster.kubectl("uncordon", other)
        if fault == "link":
            stack.enter_context(node.cut())
        elif fault == "warden":
            node.kill_warden()
        else:
            node.kill()
            stack.callback(node.start)
        await anyio.sleep(600)  # the fault ends the sample

    cluster.kubectl("cordon", other)
    try:
        with contextlib.ExitStack() as stack:
            log = evaluate(tmp_path, strike, max_samples=1, retry_on_error=1)
            cluster.wait_for(
                "the end of every cell, with the fault still there", lambda: not node.processes("stockade-*/")
            )
    finally:
        cluster.kubectl("uncordon", other)
        cluster.wait_for_wardens()
    assert (struck, scores_of(log)) == ([name], SCORES), log.error
    [(retried, error)] = [(sample, error) for sample in log.samples for error in sample.error_retries]
    assert node.url in error.message
    assert fault == "warden" or retried.metadata["stockade"]["host"] == cluster.nodes[other].url


@pytest.mark.anyio
async def test_the_kill_switch_stops_what_it_can_reach_and_names_what_it_cannot(cluster, tmp_path):
    lost = cluster.nodes["node-b"]
    with contextlib.suppress(stockade.HostError):
        async with a_cell_on_each_node() as (_, reached, _):
            with lost.cut():
                killed = await in_thread(stockade_in, tmp_path, "kill", "--all", "--json")
                await until(lambda: not lost.leftovers())
    cluster.wait_for_wardens()
    assert killed.returncode == 3 and f"This leaves out {lost.url}" in killed.stderr, killed
    assert [row["cell"] for row in json.loads(killed.stdout)["cells"]] == [reached.id]
