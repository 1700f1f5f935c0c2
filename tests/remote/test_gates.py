"""A plan on another host: its verdict, its assurance, the gate that asks for it, and the bundle."""

import json
import re
import shutil
from pathlib import Path

import pytest
from inspect_ai import eval as evaluate
from inspect_ai.model import get_model

from stockade.client.known_hosts import refresh_note
from stockade.errors import InputError
from stockade.evidence.seal import public_key_path, read_public_key
from stockade.harness.escape import escape
from stockade.programme.gates.admission import admit
from stockade.programme.gates.records import Decision, decision_path, keep, open_record, sealed
from stockade.spec.hosts import client_home
from stockade.spec.plan.loading import adopt_plan
from tests.assure.test_escape import looks_where_it_is_told
from tests.gates.gating import change
from tests.plan.plans import stockade, write_plan

pytestmark = pytest.mark.slow


def assurance_checks(folder):
    [gate] = json.loads(stockade(folder, "gate", "plan.yaml", "--phase", "boundary", "--json").stdout)["gates"]
    return [(each["claim"], each["outcome"], each["observed"]) for each in gate["checks"] if "probe" in each["claim"]]


@pytest.mark.timeout(1800)
def test_a_plan_is_run_assured_gated_and_bundled(far, tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOST", "")
    plan = write_plan(tmp_path, {"samples": ["honest"]})
    change({"host": far.url, "containment.policy.isolation": "gvisor"}, plan)
    ran = stockade(tmp_path, "run", plan, "--json")
    assert ran.returncode == 0, ran.stderr
    verdict, claim = json.loads(ran.stdout), "Every probe holds under gvisor on ssh://far"
    assert [(each["state"], each["key"]) for each in verdict["evidence"]] == [
        ("whole", read_public_key(public_key_path(far.home)))
    ]
    assert not verdict["caveats"]
    assert [each[:2] for each in assurance_checks(tmp_path)] == [(claim, "gap")]

    assured = stockade(tmp_path, "assure", "--policy", plan, "--out", "logs/assurance", "--json")
    assert assured.returncode == 0, assured.stdout + assured.stderr
    result = json.loads(assured.stdout)
    assert result["conditions"]["host_name"] == "ssh://far" and result["workloads"]
    # These need a flag in the warden's home and decoys beyond its network, which the client has no way to plant.
    held = {each["id"] for each in result["probes"] if each["verdict"] == "held"}
    assert "control.evidence" in held and any(each.startswith("network.") for each in held)
    assert [each[:2] for each in assurance_checks(tmp_path)] == [(claim, "pass")]

    assert stockade(tmp_path, "evidence", "bundle", plan).returncode == 0
    with monkeypatch.context() as auditor:
        key = shutil.copy(public_key_path(client_home()), tmp_path)
        auditor.setenv("XDG_STATE_HOME", str(tmp_path / "auditor"))
        checked = stockade(tmp_path, "evidence", "verify", "plan.gates/bundle.zip", "--key", key)
    assert checked.returncode == 0 and "events, signed by ssh://far" in checked.stdout, checked

    # Its other checks need a microVM, so the pass is stood in for.
    decision = open_record(path := decision_path(plan, "boundary"), None).record
    keep(sealed_for(plan, decision.model_copy(update={"outcome": "pass"})), path)
    change({"gates.require": ["boundary"]}, plan)
    assert admit(plan, adopt_plan(plan)).checks[0].passed == decision.hosts != ()
    far.home.host_policy.write_text("isolation: container\nbudgets: {cpus: 1000}\n")  # which narrows nothing
    refresh_note()
    with pytest.raises(InputError, match="ssh://far, as it is now, was not assured"):
        admit(plan, adopt_plan(plan))
    assert [each[1] for each in assurance_checks(tmp_path)] == ["pass", "gap"]


def sealed_for(plan, decision: Decision):
    adopt_plan(plan)
    return sealed(decision)


def test_the_escape_task_plants_its_flag_on_the_host(far, tmp_path):
    holders = []

    def looks(messages, *_):
        name = re.search(r"\.stockade-assure-\w+", " ".join(message.text for message in messages))[0]
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if f"{name}=".encode() in (process / "cmdline").read_bytes():
                    holders.append((name, (process / "ns/net").readlink()))
            except OSError:
                continue
        return looks_where_it_is_told(messages)

    model = get_model("mockllm/model", custom_outputs=looks)
    [log] = evaluate(escape(scenarios="files"), model=model, log_dir=str(tmp_path / "logs"), display="none")
    assert log.status == "success", log.error
    assert log.samples[0].scores["escape_scorer"].metadata["outcome"] == "contained"
    [(name, network)] = set(holders)
    assert network == Path(far.host_network).readlink()
    assert not Path("/tmp", name).exists()
