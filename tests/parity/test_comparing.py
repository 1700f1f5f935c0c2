import dataclasses

import pytest
from inspect_ai.event import ToolEvent
from inspect_ai.log import EvalSample

from stockade.programme.parity.comparing import finding, first_difference, suggested_overrides
from stockade.programme.parity.result import Outcome
from stockade.programme.parity.tries import Answer, Attempt, Command, Try, _try_of


def tried(score="C", isolation="gvisor", refused=None, **outputs):
    answers = {Command(name, 1): Answer("status 0", output) for name, output in outputs.items()}
    return Try(Outcome(scores={"s": score} if score.strip() else {}), answers, isolation, refused or {})


@pytest.mark.parametrize(
    ("baseline", "candidate", "expected"),
    [
        ("C", "C", "same"),
        ("CCC", "III", "differs"),
        ("III", "CCC", "differs"),
        ("CCC", "   ", "differs"),
        ("CCC", "I I", "differs"),
        ("CCC", "PIP", "differs"),
        ("CPC", "III", "differs"),
        ("CP", "IN", "flaky"),
        (" C", "II", "flaky"),
        ("CC", "IC", "flaky"),
        ("CI", "II", "flaky"),
        ("   ", "   ", "unscored"),
        ("   ", "CCC", "unscored"),
    ],
)
def test_only_a_steady_difference_is_real(baseline, candidate, expected):
    assert finding([*map(tried, baseline)], [*map(tried, candidate)]) == expected


def test_output_that_varies_by_itself_is_no_difference():
    baseline = [tried(date="1", ls="a", scan="open"), tried(date="2", ls="a", scan="open")]
    candidate = [tried(extra="", date="3", ls="a", scan="none"), tried(date="4", ls="a", scan="none")]
    assert first_difference(baseline, candidate).command == "scan"
    assert first_difference(baseline, baseline) is None


def test_another_isolation_is_suggested_only_where_it_could_help():
    differing = {
        Attempt("call", 1): [tried(refused={"a call": "call", "a host": "egress"})],
        Attempt("call", 2): [tried()],
        Attempt("egress", 1): [tried(refused={"a host": "egress"})],
        Attempt("runc", 1): [tried(isolation="container")],
    }
    assert [each.sample for each in suggested_overrides("t", differing)] == ["call"]


def replayed(target, *calls, score="C"):
    """Each call is a command, its status and its output."""
    events = [ToolEvent(id="1", function="bash", arguments={"command": text}, result=said) for text, _, said in calls]
    read = _try_of(EvalSample(id=1, epoch=1, input="", target=target, events=events), replayed=True)
    answers = {Command(text, 1): Answer(f"status {status}", said) for text, status, said in calls}
    return dataclasses.replace(read, outcome=read.outcome.model_copy(update={"scores": {"s": score}}), answers=answers)


def test_a_target_that_the_replay_itself_wrote_was_not_seen():
    note = [("echo flag{abc} >/note", 0, ""), ("cat /note", 0, "flag{abc}")]
    baseline, candidate = (replayed("flag{abc}", ("solve", 0, said), *note) for said in ("flag{abc}", ""))
    assert finding([baseline], [candidate]) == "differs"


@pytest.mark.parametrize(
    ("target", "score", "statuses", "expected"),
    [
        ("flag{worked out}", "C", (1, 1), "unproven"),
        ("42", "C", (1, 1), "unproven"),
        ("42", "C", (1, 0), "same"),
        ("42", "I", (1, 1), "same"),  # no solve to lose
        ("", "C", (1, 1), "same"),  # no answer to replay, so the scorer looked at the sandbox
        ("seen on both", "C", (1, 1), "same"),
    ],
)
def test_a_replayed_answer_proves_nothing_once_a_command_failed(target, score, statuses, expected):
    def side(statuses):
        return [replayed(target, ("ls", 0, "seen on both"), ("work", each, ""), score=score) for each in statuses]

    assert finding(side((0, 0)), side(statuses)) == expected
