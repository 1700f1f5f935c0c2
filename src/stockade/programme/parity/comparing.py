"""Sets the tries of two sandboxes side by side. No input or output happens here."""

import glob
from collections.abc import Iterator, Mapping, Sequence

from stockade.programme.parity.result import Finding, FirstDifference, SampleParity
from stockade.programme.parity.tries import Answer, Attempt, Command, Try
from stockade.spec.policy.microvm import Override

_UNDER_GVISOR = ("gvisor", "nested")
_POLICY_KINDS = {"egress", "budget"}  # which another isolation would refuse too


def finding(baseline: Sequence[Try], candidate: Sequence[Try]) -> Finding:
    """A difference is real only if each side gave the same every time."""
    sides = [[(each.outcome.scores, each.outcome.saw_target) for each in side] for side in (baseline, candidate)]
    if any(result != side[0] for side in sides for result in side):
        return "flaky"
    if not baseline[0].outcome.scores:  # with nothing to hold it to, the candidate is neither right nor wrong
        return "unscored"
    return "same" if sides[0][0] == sides[1][0] else "differs"


def compare(attempt: Attempt, baseline: Sequence[Try], candidate: Sequence[Try]) -> SampleParity:
    found = finding(baseline, candidate)
    return SampleParity(
        sample=attempt.sample,
        epoch=attempt.epoch,
        finding=found,
        baseline=tuple(each.outcome for each in baseline),
        candidate=tuple(each.outcome for each in candidate),
        first_difference=first_difference(baseline, candidate) if found == "differs" else None,
        refused=tuple(dict.fromkeys(reason for each in candidate for reason in each.refused)),
    )


def first_difference(baseline: Sequence[Try], candidate: Sequence[Try]) -> FirstDifference | None:
    """The first command with another status, or else with other output.

    Output that changes between one side's own tries, such as a time or a host name, is no difference.
    """
    shared = [command for command in baseline[0].answers if command in candidate[0].answers]
    for part in Answer._fields:
        for command in shared:
            theirs, ours = (set(_parts(side, command, part)) for side in (baseline, candidate))
            if len(theirs) == len(ours) == 1 and theirs != ours:
                shown = [
                    f"{status}\n{output}".strip()
                    for status, output in (side[0].answers[command] for side in (baseline, candidate))
                ]
                return FirstDifference(command=command.text, baseline=shown[0], candidate=shown[1])
    return None


def _parts(side: Sequence[Try], command: Command, part: str) -> Iterator[str]:
    return (getattr(each.answers[command], part) for each in side if command in each.answers)


def suggested_overrides(task: str, differing: Mapping[Attempt, Sequence[Try]]) -> tuple[Override, ...]:
    """A real kernel for each sample that differed under gVisor, unless only the policy's own rules refused it."""
    samples = [
        attempt.sample
        for attempt, tries in differing.items()
        if tries[0].isolation in _UNDER_GVISOR
        and not (tries[0].refused and {*tries[0].refused.values()} <= _POLICY_KINDS)
    ]
    return tuple(
        Override(task=_pattern(task), sample=_pattern(each), isolation="vm") for each in dict.fromkeys(samples)
    )


def _pattern(name: str) -> str:
    escaped = glob.escape(name)
    return escaped if len(escaped) <= 200 else glob.escape(name[:66]) + "*"
