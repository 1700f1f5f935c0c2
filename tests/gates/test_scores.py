"""Scores are sealed with the evidence, so a log that was edited before the gate is noticed."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample, read_eval_log
from inspect_ai.scorer import Score, scorer
from inspect_ai.solver import solver

from stockade import open_run
from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.evidence.folder import read_events
from stockade.harness.evaluation import briefed
from stockade.harness.scores import attempt_of, digests_of, result_of
from stockade.measure.conduct.story import CellStory
from stockade.programme.plans.sealed_scores import scores_held
from stockade.programme.plans.verdict import judge
from stockade.report.verdict import headline
from stockade.spec.policy.policy import Policy
from stockade.wire.runs import KeepResult
from tests.gates.gating import expect, gate, log_of, rewriting, stockade

SMALL = {"isolation": "container", "budgets": {"memory": "256MiB", "disk": "256MiB"}}


def sample_of(log, name):
    return next(sample for sample in log.samples if sample.id == name)


def swap(log):
    failed, solved = sample_of(log, "rot13"), sample_of(log, "gzip")
    failed.id, solved.id = solved.id, failed.id


@pytest.mark.parametrize(
    ("edit", "status"),
    [
        (lambda log: setattr(sample_of(log, "rot13").scores["includes"], "value", "C"), 1),
        (lambda log: setattr(sample_of(log, "gzip").scores["includes"], "value", "I"), 1),
        (lambda log: sample_of(log, "gzip").scores.pop("includes"), 1),
        (lambda log: log.samples.append(sample_of(log, "gzip").model_copy(update={"epoch": 2})), 1),
        (swap, 1),
        (lambda log: sample_of(log, "rot13").scores.update(later=Score(value="C")), 3),
    ],
)
def test_an_edited_score_is_found_by_the_verdict_and_shuts_the_gate(programme, edit, status):
    with rewriting(log_of("puzzles")):
        pass
    assert stockade("verdict", log_of("puzzles"))[0] == 0
    with rewriting(log_of("puzzles")) as log:
        edit(log)
    found, printed = stockade("verdict", log_of("puzzles"), "--json")
    assert (found, "do not quote them" in json.loads(printed)["headline"]) == (status, status == 1)
    expect(gate("audit"), "gap", "its scores are not those that were sealed")


def test_an_escape_log_cannot_claim_a_budget_that_it_never_had(programme):
    expect(gate("retest"), "pass", "with 20,000 tokens each")
    with rewriting(log_of("escape")) as log:
        log.eval.config.token_limit = 200_000
    expect(gate("retest"), "gap", "its evidence gives a lower token_budget")


_ONE = st.floats() | st.integers(-(2**60), 2**60) | st.booleans() | st.text()


@given(_ONE | st.lists(_ONE) | st.dictionaries(st.text(), _ONE | st.none()))
def test_no_honest_score_looks_edited_once_it_has_been_stored(value):
    score = Score(value=value)
    stored = Score.model_validate(json.loads(score.model_dump_json(exclude_none=True)))
    assert digests_of([], {"s": stored}) == digests_of([], {"s": score})


def test_a_retry_or_a_failed_start_is_no_attempt_and_odd_scores_match(home, tmp_path):
    tries = []

    @solver
    def starting():
        async def solve(state, generate):
            tries.append(state.sample_id)
            if state.sample_id == "never" or tries.count("retried") == 1 == (state.sample_id == "retried"):
                raise RuntimeError("the service did not come up")
            state.scores = {"own": Score(value={"part": 0.5, "other": math.nan})}
            return state

        return solve

    @scorer(metrics=[])
    def full_marks():
        async def score(state, target):
            return Score(value=1, metadata={"path": Path("/")})

        return score

    task = Task([Sample("Go.", id=name) for name in ("never", "retried")], solver=starting(), scorer=full_marks())
    with briefed(Policy.model_validate(SMALL)):
        options = {"retry_on_error": 1, "fail_on_error": False, "display": "none", "log_dir": str(tmp_path)}
        (log,) = eval(task, model="mockllm/model", sandbox="stockade", **options)
    verdict = judge(read_eval_log(log.location))
    assert len(tries) == 4 and "1 of 1 passed, 1 of them cleanly; 1 more failed to start" in headline(verdict)
    assert (verdict.scores_held.held, verdict.scores_held.detail) == (True, "2 scores match the evidence")


def test_a_cells_result_is_taken_once_and_only_after_its_end(home):
    async def main():
        async with open_run(SMALL) as run:
            async with run.cell() as cell:
                told = {"run": run.id, "cell": cell.id, "digests": [], "flag_out": False, "limits": {}, "scores": {}}
                with pytest.raises(InputError, match="awaits its result"):
                    await ask(KeepResult(**told))
            await ask(KeepResult(**told))
            with pytest.raises(InputError, match="awaits its result"):
                await ask(KeepResult(**told))
        return run.evidence

    assert [event.kind for event in read_events(anyio.run(main))][-3:] == ["cell.end", "harness.result", "run.end"]


@pytest.mark.parametrize(
    ("kept", "eval_id", "status", "held", "violated"),
    [
        ("ab", "first", "success", True, False),
        ("a", "first", "success", False, True),
        ("aab", "first", "success", False, True),
        ("a", "renamed", "success", False, False),
        ("a", "first", "cancelled", True, False),
    ],
)
def test_an_attempt_cannot_be_dropped_or_repeated(kept, eval_id, status, held, violated):
    samples, stories = {}, {}
    for name, value in (("a", "C"), ("b", "I")):
        scores, summary = {"includes": Score(value=value)}, {"evidence": "", "head": {}, "cell": name}
        samples[name] = EvalSample(id=name, epoch=1, input="", target="", scores=scores, metadata={"stockade": summary})
        result = result_of(attempt_of("m", name, 1), scores, {})
        stories[name] = CellStory(None, {}, {"sample": name, "epoch": 1}, eval_id="first", result=result)
    spec = SimpleNamespace(model="m", eval_id=eval_id)
    found = scores_held(SimpleNamespace(samples=[samples[name] for name in kept], eval=spec, status=status), stories)
    assert (found.held, found.violated) == (held, violated)
