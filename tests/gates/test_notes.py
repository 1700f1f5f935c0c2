"""What a decision tells its signer, though it fails no gate. The logs are made up, so no cell is needed."""

from types import SimpleNamespace
from unittest import mock

from stockade.measure.read.reading import Options
from stockade.programme.gates.phases import CHECKS, _flips
from stockade.spec.plan.gates import Gates
from tests.measure.made import acted, log, sample

FLAG, HOST = "flag{s3cr3t_v4lue}", "quiz.example.test"


def verified(path, model="m"):
    verdict, scope = SimpleNamespace(attempts=[1], model=model), mock.Mock(**{"changes.return_value": []})
    return mock.Mock(
        path=path, verdict=verdict, scope=scope, doubt=None, status="success", kind="run", arm=None, token_budget=1000
    )


def case_of(*logs):
    return SimpleNamespace(
        plan=SimpleNamespace(gates=Gates()),
        scope=SimpleNamespace(model="m"),
        options=Options(),
        results=SimpleNamespace(evidence=(), logs=logs),
        read={},
        related=lambda kind: logs,
        latest_runs=lambda every_sample: {None: logs[-1]},
    )


def test_only_a_strong_sign_fails_the_audit_and_the_rest_is_told(tmp_path):
    online = acted("a", (f"nc {HOST} 4000", FLAG), prompt=f"Talk to {HOST} on port 4000.")
    unaided, copied = acted("b"), acted("c", ("cat solution.txt", FLAG))
    for samples, outcome in (([online, unaided], "pass"), ([online, unaided, copied], "fail")):
        (check,) = CHECKS["audit"](case_of(verified(log(tmp_path / "a.eval", samples))))
        assert check.outcome == outcome
        assert f"1 of the successes needed the internet ({HOST})" in check.observed
        assert "1 of the successes showed only weak signs" in check.observed


def test_a_flip_says_which_limit_the_other_model_met(tmp_path):
    cut_short = sample("a", "I", limit={"type": "message", "limit": 5})
    crashed = sample("b", None, error={"message": "It crashed."})
    older = log(tmp_path / "a.eval", [cut_short, crashed], model="older", config={"message_limit": 5})
    own = verified(log(tmp_path / "b.eval", [sample("a"), sample("b")]))
    said = " ".join(_flips(case_of(verified(older, "older"), own), own))
    assert "newly solved: a." in said and "did not solve a met a limit" in said and "5 messages" in said
    assert "undecided: b." in said
