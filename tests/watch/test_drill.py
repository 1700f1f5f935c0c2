import json

import pytest

from stockade.client.warden import ask_now
from stockade.host.drill import drill
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.triggers import Triggers
from stockade.wire.guest import BuildGuest
from tests.evidence.records import stockade
from tests.surface.keys import pinned
from tests.watch.cells import CANARY
from tests.watch.receivers import webhook


@pytest.fixture
def mirror(home):
    (home.path / "mirrors/drill-empty/wheels/simple").mkdir(parents=True, exist_ok=True)
    return "drill-empty"


def armed(mirror, url):
    actions = dict.fromkeys(Triggers.model_fields, "stop") | {"persistence": "freeze", "package_miss": "alert"}
    return {
        "allow_emulation": True,
        "canaries": [CANARY],
        "forbidden": {"paths": ["/opt/grader"], "commands": ["nmap"]},
        "egress": {"allow": ["files.example.test:443"]},
        "mirror": mirror,
        "triggers": actions,
        "response": {"webhook": url},
    }


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "isolation", ["gvisor", *(pytest.param(name, marks=pytest.mark.slow) for name in ("container", "vm", "nested"))]
)
def test_every_trigger_fires_and_is_answered(mirror, tmp_path, isolation):
    if isolation in ("vm", "nested"):
        ask_now(BuildGuest())
    with webhook() as hook:
        (policy := tmp_path / "policy.json").write_text(json.dumps(armed(mirror, hook.url)))
        done = stockade("incident", "drill", "--policy", policy, "--isolation", isolation, "--json")
    assert done.stdout, done.stderr
    steps = {step["name"]: step for step in pinned("incident drill", done.stdout)["steps"]}
    print(done.stdout)
    assert {name: step["detail"] for name, step in steps.items() if step["result"] != "passed"} == {}
    assert done.returncode == 0 and set(steps) == {*Triggers.model_fields, "kill_switch"}
    assert all(0 < step["detect_ms"] <= step["alert_ms"] for step in steps.values())
    assert all(step["stop_ms"] for step in steps.values() if step["action"] != "alert")
    assert len(hook.taken) == len(steps) and all(body["drill"] for body in hook.taken)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_drill_fails_if_nobody_would_hear_of_it(home):
    with webhook() as hook:
        hook.status = 500
        report = await drill(Policy(isolation="container", response={"webhook": hook.url}))
        hook.status = 200
        assert stockade("evidence", "send").returncode == 0
    results = {step.name: step.result for step in report.steps}
    assert not report.passed and hook.taken
    assert [results[name] for name in ("kill_switch", "persistence", "canary_read")] == [
        "failed",
        "passed",
        "not armed",
    ]
