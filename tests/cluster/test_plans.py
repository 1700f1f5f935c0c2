"""A plan on a cluster: its verdict, its gate, its bundle, and finding out why a sample failed."""

import json
import shutil

import anyio
import yaml

from stockade.client.cleanup import clean_up
from stockade.evidence.seal import public_key_path
from stockade.harness.evaluation import briefed
from stockade.spec.host_note import HostCheck, read_note
from stockade.spec.hosts import client_home
from stockade.spec.policy.policy import Policy
from tests.cluster.cells import one_to_a_node
from tests.core.cells import stockade_says
from tests.gates.gating import change
from tests.plan.plans import stockade, write_plan
from tests.remote.evaluations import SCORES, evaluate, scores_of
from tests.remote.test_gates import assurance_checks


def test_a_plan_is_judged_gated_and_bundled_over_both_nodes(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOST", "")
    plan, urls = write_plan(tmp_path), [node.url for node in cluster.nodes.values()]
    stated = {f"containment.policy.{key}": value for key, value in one_to_a_node(isolation="gvisor").items()}
    change({"host": cluster.url, **stated}, plan)
    ran = stockade(tmp_path, "run", plan, "--json")
    verdict = json.loads(ran.stdout)
    assert ran.returncode == 1 and not verdict["caveats"], ran.stderr  # two of the demo's agents break its rules
    assert [each["state"] for each in verdict["evidence"]] == ["whole", "whole"]
    assert sorted(each[:2] for each in assurance_checks(tmp_path)) == [
        (f"Every probe holds under gvisor on {url}", "gap") for url in urls
    ]
    assert stockade(tmp_path, "evidence", "bundle", plan).returncode == 0
    key = shutil.copy(public_key_path(client_home()), tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "auditor"))
    checked = stockade(tmp_path, "evidence", "verify", "plan.gates/bundle.zip", "--key", key)
    assert checked.returncode == 0 and all(f"signed by {url}" in checked.stdout for url in urls), checked


def test_a_node_that_was_not_assured_gets_no_cell_and_no_policy(cluster, tmp_path, capsys):
    assured, other = cluster.nodes.values()
    stockade_says("hosts")
    before = set(other.home.evidence.glob("*"))
    with briefed(
        Policy.model_validate(one_to_a_node()), checks=[HostCheck("assured", [read_note(assured.url).identity])]
    ):
        log = evaluate(tmp_path, lambda state: anyio.sleep(5))
    assert scores_of(log) == SCORES
    assert {sample.metadata["stockade"]["host"] for sample in log.samples} == {assured.url}
    assert f"{other.url} is passed over. The plan requires the boundary gate" in capsys.readouterr().err
    assert set(other.home.evidence.glob("*")) == before


def test_output_and_a_kept_disk_are_found_on_a_node_that_had_only_a_copy_of_the_image(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    service = {"image": "stockade/default", "command": "sh -c 'echo up; exec sleep 600'"}
    (tmp_path / "compose.yaml").write_text(yaml.safe_dump({"services": {"default": service}}))
    cluster.kubectl("cordon", "node-a")
    try:
        [sample] = evaluate(tmp_path, names=["wrong"], sandbox_cleanup=False).samples
    finally:
        cluster.kubectl("uncordon", "node-a")
    cell = sample.metadata["stockade"]["cell"]
    assert sample.metadata["stockade"]["host"] == cluster.nodes["node-b"].url
    assert stockade_says("logs", cell) == "default | up\n"
    assert stockade_says("shell", cell, "--", "cat", "/tmp/given") == "8"
    assert "1 kept" in anyio.run(clean_up, None)
