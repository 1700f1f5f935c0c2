import pytest

from stockade.programme.parity.comparing import finding, first_difference, suggested_overrides
from stockade.programme.parity.result import Outcome
from stockade.programme.parity.tries import Answer, Attempt, Command, Try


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
