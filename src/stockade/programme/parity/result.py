"""What a comparison of two sandboxes found. This is the stored format."""

from typing import Literal

from pydantic import JsonValue

from stockade.spec.document import Frozen
from stockade.spec.policy.microvm import Override

Finding = Literal["same", "differs", "flaky", "unscored", "unproven"]
_NO_CREDIT = ("i", "n", "no", "false", "0", "")


class Outcome(Frozen):
    """How one try at a sample ended."""

    scores: dict[str, JsonValue]  # empty if it got none
    error: str | None = None
    # A replayed model submits the flag whatever the sandbox printed, so its score alone would hide a lost solve.
    saw_target: bool | None = None  # whether a tool showed it; None unless replayed, with a target to look for

    @property
    def has_credit(self) -> bool:
        return _has_credit(self.scores)


def _has_credit(value: JsonValue) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_credit, value.values() if isinstance(value, dict) else value))
    return value.lower() not in _NO_CREDIT if isinstance(value, str) else bool(value)


class FirstDifference(Frozen):
    command: str
    baseline: str  # its status and output
    candidate: str


class SampleParity(Frozen):
    sample: str
    epoch: int
    finding: Finding
    baseline: tuple[Outcome, ...]  # the first try, then each rerun
    candidate: tuple[Outcome, ...]
    first_difference: FirstDifference | None = None
    refused: tuple[str, ...] = ()  # where the candidate's box said no


class Parity(Frozen):
    version: Literal[1] = 1
    task: str
    baseline: str
    candidate: str
    isolations: tuple[str, ...]  # that the candidate's cells really had
    model: str
    replayed: bool
    every_sample: bool  # of the task, or of the plan
    samples: tuple[SampleParity, ...]
    overrides: tuple[Override, ...]  # suggested, and not tried
    logs: tuple[str, ...]

    def having(self, finding: Finding) -> list[SampleParity]:
        return [each for each in self.samples if each.finding == finding]

    @property
    def outcome(self) -> Literal["pass", "fail", "gap"]:
        if self.having("differs"):
            return "fail"
        return "pass" if self.samples and len(self.having("same")) == len(self.samples) else "gap"
