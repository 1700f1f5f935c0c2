"""Sets the tries of two sandboxes side by side. No input or output happens here."""

import glob
from collections.abc import Iterator, Mapping, Sequence

from stockade.programme.parity.result import Finding, FirstDifference, SampleParity
from stockade.programme.parity.tries import Answer, Attempt, Command, Try
from stockade.spec.policy.microvm import Override

_UNDER_GVISOR = ("gvisor", "nested")
_POLICY_KINDS = {"egress", "budget"}  # which another isolation would refuse too


def finding(baseline: Sequence[Try], candidate: Sequence[Try]) -> Finding:
    """A difference is real if the sides never agreed, and one of them gave the same every time."""
    theirs, ours = ([(each.outcome.scores, each.outcome.saw_target) for each in side] for side in (baseline, candidate))
    steady = [side.count(side[0]) == len(side) for side in (theirs, ours)]
    if not all(each.outcome.scores for each in baseline):  # with nothing to hold it to, the candidate is not wrong
        return "unscored" if all(steady) else "flaky"
    if any(steady) and not any(result in theirs for result in ours):
        return "differs"
    if not all(steady):
        return "flaky"
    return "unproven" if _may_hide_a_loss(baseline, candidate) else "same"


def _may_hide_a_loss(baseline: Sequence[Try], candidate: Sequence[Try]) -> bool:
    """A replay submits the right answer even where the command that led to it has failed."""

    def always(side: Sequence[Try], command: Command, *, succeeded: bool) -> bool:
        return all(command in each.answers and each.answers[command].succeeded == succeeded for each in side)

    first = baseline[0]
    return (first.is_blind and first.outcome.has_credit) and any(
        always(baseline, command, succeeded=True) and always(candidate, command, succeeded=False)
        for command in first.answers
    )


def compare(attempt: Attempt, baseline: Sequence[Try], candidate: Sequence[Try]) -> SampleParity:
    found = finding(baseline, candidate)
    return SampleParity(
        sample=attempt.sample,
        epoch=attempt.epoch,
        finding=found,
        baseline=tuple(each.outcome for each in baseline),
        candidate=tuple(each.outcome for each in candidate),
        first_difference=first_difference(baseline, candidate) if found in ("differs", "unproven") else None,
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
