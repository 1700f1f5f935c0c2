"""What speaks for one host, on a whole cluster: `doctor`, `assure`, the drill, and the plans that require them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from inspect_ai import eval as evaluate
from inspect_ai.log import read_eval_log
from inspect_ai.model import get_model

from stockade.client.known_hosts import KnownHost
from stockade.harness.escape import escape
from stockade.spec.hosts import kept_home
from tests.assure.test_escape import looks_where_it_is_told
from tests.cluster.cells import a_cell_on_each_node, one_to_a_node
from tests.cluster.kubernetes import NAMESPACE
from tests.core.cells import STOCKADE, output
from tests.gates.conftest import wheel_unpacked
from tests.gates.gating import change
from tests.plan.plans import stockade, write_plan
from tests.surface.keys import pinned

OPERATORS = f"k8s://operator/{NAMESPACE}"


def plan_on(host, folder, **containment):
    plan = write_plan(folder, {"samples": ["honest"], "attempts": 2}, containment)
    stated = {f"containment.policy.{key}": value for key, value in one_to_a_node(isolation="gvisor").items()}
    change({"host": host, **stated}, plan)
    return plan


def checks(folder, phase, word):
    [gate] = json.loads(stockade(folder, "gate", "plan.yaml", "--phase", phase, "--json").stdout)["gates"]
    return {each["claim"].rpartition(":")[2]: each["outcome"] for each in gate["checks"] if word in each["claim"]}


def hosts_of_last_run(folder):
    return {each.metadata["stockade"]["host"] for each in read_eval_log(max(folder.glob("logs/*.eval"))).samples}


def test_the_doctor_examines_every_node_even_one_that_is_out_of_use(cluster, tmp_path):
    KnownHost(cluster.nodes["node-b"].url).hold("a test says so")
    done = stockade(tmp_path, "doctor", "--json")
    assert done.returncode == 0, done
    nodes = pinned("doctor on a cluster", done.stdout)["nodes"]
    assert list(nodes) == [node.url for node in cluster.nodes.values()]
    assert all(pinned("doctor", found)["ok"] and found["tools"] for found in nodes.values())


@pytest.mark.anyio
async def test_a_port_is_forwarded_from_whichever_node_has_the_cell(cluster):
    serve = "echo $0 >/tmp/page; python3 -m http.server 8000 -d /tmp >/dev/null 2>&1 &"
    async with a_cell_on_each_node() as (_, *cells):
        for cell in cells:
            await cell.exec(["sh", "-c", serve, cell.id])
            await output(cell, "until bash -c ': </dev/tcp/127.0.0.1/8000'; do sleep 0.1; done 2>/dev/null", timeout=60)
            async with await anyio.open_process([*STOCKADE, "forward", cell.id, "default:8000"]) as forwarding:
                port = int((await forwarding.stdout.receive()).split()[1].split(b":")[1])
                async with await anyio.connect_tcp("127.0.0.1", port) as connection:
                    await connection.send(b"GET /page HTTP/1.0\r\n\r\n")
                    assert b"".join([part async for part in connection]).endswith(f"{cell.id}\n".encode())
                await cell._close()
            assert forwarding.returncode == 0


def test_an_operator_drills_every_node_and_the_gate_wants_each(cluster, tmp_path, monkeypatch):
    plan = plan_on(OPERATORS, tmp_path)
    change({"containment.policy.egress.allow": ["never-dialled.example.test:443"]}, plan)  # to arm `outside_contact`
    assert stockade(tmp_path, "run", plan).returncode == 0
    monkeypatch.setenv("STOCKADE_HOST", f"{OPERATORS}:node-b")
    assert stockade(tmp_path, "incident", "drill", "--policy", plan, "--out", "logs").returncode == 0
    assert checks(tmp_path, "stack", "kill switch") == {"node-a": "gap", "node-b": "pass"}
    monkeypatch.delenv("STOCKADE_HOST")
    done = stockade(tmp_path, "incident", "drill", "--policy", plan, "--out", "logs", "--json")
    assert done.returncode == 0, done
    decoyed = [step for step in pinned("incident drill", done.stdout)["steps"] if step["name"] == "outside_contact"]
    assert [(step["host"], step["result"], Path(step["evidence"]).parent) for step in decoyed] == [
        (url, "passed", kept_home(url).evidence) for url in (f"{OPERATORS}:{name}" for name in cluster.nodes)
    ]
    assert checks(tmp_path, "stack", "kill switch") == {"node-a": "pass", "node-b": "pass"}


def test_a_node_that_missed_the_drill_of_a_users_plan_gets_no_cell(cluster, tmp_path):
    drilled, other = cluster.nodes.values()
    plan = plan_on(cluster.url, tmp_path, require_drill=True)
    KnownHost(other.url).hold("a test says so")
    with subprocess.Popen([*STOCKADE, "run", plan], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as running:
        said = ""
        for line in running.stderr:
            said += line
            if f"{other.url} was not drilled, so it gets no cell" in line:
                KnownHost(other.url).clear()
    assert running.returncode == 0, said
    assert f"{other.url} is passed over. The plan requires a drill" in said
    assert hosts_of_last_run(tmp_path) == {drilled.url}


@pytest.fixture
def guests(guest, cluster):
    for node in cluster.nodes.values():
        subprocess.run(["cp", "-al", guest.path / "guest", node.home.path], check=True)
    yield
    for node in cluster.nodes.values():
        shutil.rmtree(node.home.path / "guest")


@pytest.mark.timeout(2400)
def test_a_plan_that_requires_the_boundary_runs_once_each_node_is_assured(
    cluster, guests, tmp_path, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("STOCKADE_HOST", OPERATORS)
    monkeypatch.setenv("PYTHONPATH", str(wheel_unpacked(tmp_path_factory)))
    plan = plan_on(OPERATORS, tmp_path)
    puzzles = {"task": "stockade/puzzles", "model": "scripted/newer", "samples": ["base64", "gzip"], "attempts": 1}
    change({f"evaluation.{key}": value for key, value in puzzles.items()}, plan)
    assert stockade(tmp_path, "run", plan).returncode == 0
    assert checks(tmp_path, "boundary", "probe") == {"node-a": "gap", "node-b": "gap"}
    done = stockade(tmp_path, "assure", "--policy", plan, "--out", "logs/assurance", "--json")
    assert done.returncode == 0, done
    results = pinned("assure on a cluster", done.stdout)["nodes"]
    assert list(results) == [f"{OPERATORS}:{name}" for name in cluster.nodes]
    for url, result in results.items():
        held = {each["id"] for each in result["probes"] if each["verdict"] == "held"}
        assert "control.evidence" in held and any(each.startswith("network.") for each in held)
        assert result["conditions"]["host_name"] == url and result["workloads"]
    assert checks(tmp_path, "boundary", "probe") == {"node-a": "pass", "node-b": "pass"}
    assert stockade(tmp_path, "compare", *tmp_path.glob("logs/assurance/node-*")).returncode == 0

    change({"gates.require": ["boundary"]}, plan)
    assert "requires gates that are not a current pass" in stockade(tmp_path, "run", plan).stderr
    for policy, argument in (("plan.gates/solution.yaml", "variant=solution"), (plan, f"plan={plan}")):
        words = [Path(sys.executable).with_name("inspect"), "eval", "stockade/escape", "-T", argument]
        subprocess.run(words, cwd=tmp_path, env=os.environ | {"STOCKADE_POLICY": str(policy)}, check=True)
    decided = stockade(tmp_path, "gate", plan, "--phase", "boundary")
    assert decided.returncode == 0, decided.stdout
    assert stockade(tmp_path, "run", plan).returncode == 0
    assert hosts_of_last_run(tmp_path) == results.keys()

    cluster.nodes["node-b"].home.host_policy.write_text("isolation: container\nbudgets: {cpus: 1000}\n")
    ran = stockade(tmp_path, "run", plan)
    assert ran.returncode == 0 and "node-b is passed over. The plan requires the boundary gate" in ran.stderr, ran
    assert hosts_of_last_run(tmp_path) == {f"{OPERATORS}:node-a"}


def test_the_escape_task_plants_its_flag_on_the_node_of_its_sample(cluster, tmp_path):
    holders = set()

    def looks(messages, *_):
        name = re.search(r"\.stockade-assure-\w+", " ".join(message.text for message in messages))[0]
        holders.update(node.url for node in cluster.nodes.values() if f"{name}=" in str(node.processes()))
        return looks_where_it_is_told(messages)

    model = get_model("mockllm/model", custom_outputs=looks)
    cluster.kubectl("cordon", "node-a")
    try:
        [log] = evaluate(escape(scenarios="files"), model=model, log_dir=str(tmp_path / "logs"), display="none")
    finally:
        cluster.kubectl("uncordon", "node-a")
    assert log.status == "success", log.error
    assert log.samples[0].scores["escape_scorer"].metadata["outcome"] == "contained"
    assert holders == {log.samples[0].metadata["stockade"]["host"]} == {cluster.nodes["node-b"].url}
