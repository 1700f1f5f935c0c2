"""Which results the gate counts. tests/gates/test_parity.py has the whole path, with real seals."""

from pathlib import Path

import pytest

from stockade.programme.gates.case import Case, Options
from stockade.programme.gates.parity import same_as_docker
from stockade.programme.gates.records import Receipt
from stockade.programme.gates.results import Results, Sealed
from stockade.programme.parity.result import Outcome, Parity, SampleParity
from stockade.programme.parity.subject import from_plan
from stockade.spec.plan.loading import adopt_plan
from stockade.spec.plan.scope import scope_of
from tests.gates.gating import change, stockade


@pytest.fixture
def plan(tmp_path):
    path = tmp_path / "plan.yaml"
    assert stockade("init", str(path), "--benchmark", "intercode", "--model", "mockllm/model")[0] == 0
    change({"containment.policy.budgets.memory": "2GiB"}, path)
    return path


def sealed(plan, score):
    tries = (Outcome(scores={"s": score}),)
    sample = SampleParity(sample="one", epoch=1, finding="same", baseline=tries, candidate=tries)
    fields = {"task": "t", "baseline": "docker", "candidate": "stockade", "isolations": (), "model": "m", "logs": ()}
    result = Parity(**fields, replayed=False, every_sample=True, samples=(sample,), overrides=())
    receipt = Receipt(kind="parity", scope=from_plan(plan).scope, result=result.model_dump(mode="json"))
    return Results(receipts=[Sealed(Path("parity.sealed.json"), receipt, "")])


def checked(path, results):
    plan = adopt_plan(path)
    check = same_as_docker(Case(path, plan, scope_of(plan, path.parent), results, path.parent, Options()))
    return check.outcome, check.observed


def test_a_model_that_solved_nothing_shows_nothing(plan):
    for score in ("C", "P", 0.25, {"first": 0, "second": True}):
        assert checked(plan, sealed(plan, score))[0] == "pass"
    for score in ("I", 0.0, {"first": 0, "second": False}):
        outcome, said = checked(plan, sealed(plan, score))
        assert outcome == "gap" and "no solve to lose" in said


def test_a_comparison_with_more_room_says_nothing_of_less(plan):
    results = sealed(plan, "C")
    assert checked(plan, results)[0] == "pass"
    change({"containment.policy.budgets.memory": "256MiB"}, plan)
    outcome, said = checked(plan, results)
    assert outcome == "gap" and "budgets.memory fell" in said
