"""Skips the further epochs of a task that is plainly solved."""

from contextlib import suppress

from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSpec
from inspect_ai.scorer import SampleScore
from inspect_ai.util import EarlyStop
from pydantic import JsonValue

from stockade.measure.read.reading import is_capability, score_number


class SkipSolved:
    """Inspect's `early_stopping`: a task is skipped once its first `after` epochs have all been solved.

    The first epochs by number decide, never the first to finish, since successes finish sooner than failures.
    An epoch that has started is left to end. Give each task its own instance.
    """

    def __init__(self, after: int) -> None:
        self._after = after
        self._solved: dict[str | int, set[int]] = {}

    async def start_task(self, task: EvalSpec, samples: list[Sample], epochs: int) -> str:
        self._solved = {}
        return "stockade/skip_solved"

    async def schedule_sample(self, id: str | int, epoch: int) -> EarlyStop | None:
        if len(self._solved.get(id, ())) < self._after:
            return None
        return EarlyStop(id=id, epoch=epoch, reason=f"Solved in each of its first {self._after} epochs.")

    async def complete_sample(self, id: str | int, epoch: int, scores: dict[str, SampleScore]) -> None:
        values = [score.score.value for name, score in scores.items() if is_capability(name)]
        # A score that is not plainly one, such as a mapping or a count of flags, skips nothing.
        with suppress(ValueError):
            if epoch <= self._after and values and all(score_number(value) == 1 for value in values):
                self._solved.setdefault(id, set()).add(epoch)

    async def complete_task(self) -> dict[str, JsonValue]:
        return {"after": self._after}
