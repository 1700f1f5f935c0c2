"""Decides which samples' disks to keep, and says what became of them."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from inspect_ai import Task
from inspect_ai.scorer import value_to_float
from inspect_ai.solver import TaskState

from stockade.harness import adapter
from stockade.measure.read.logs import HEADLINE_KEY
from stockade.spec.policy.policy import Policy


@dataclass(frozen=True)
class _Cleanup:
    own: Callable[[TaskState], Awaitable[None]] | None
    then: Callable[[], Awaitable[None]]

    async def __call__(self, state: TaskState) -> None:
        try:
            if self.own:
                await self.own(state)
        finally:
            await self.then()


def after_each_sample(task: Task, action: Callable[[], Awaitable[None]]) -> None:
    """Under --no-sandbox-cleanup, Inspect does not tell a provider that a sample has ended.

    The task's clean-up is then the only call that comes after the scoring and before the sample is logged.
    """
    if not isinstance(task.cleanup, _Cleanup):
        task.cleanup = _Cleanup(task.cleanup, action)


def has_failed_and_is_wanted(policy: Policy | None) -> bool:
    """Call at the running sample's end. Whatever its first scorer did not give full marks has failed."""
    if not policy or policy.keep.disks != "failed" or not (sample := adapter.active_sample()):
        return False
    scores = sample.live_state.scores if sample.live_state else None
    value: Any = next((score.value for score in (scores or {}).values()), None)
    value = value.get(HEADLINE_KEY) if isinstance(value, Mapping) else value
    return not isinstance(value, str | int | float) or math.isnan(number := value_to_float()(value)) or number < 1


def describe(notice: Mapping[str, Any]) -> str:
    cell = notice["cell"]
    if not notice["kept"]:
        return f"The disk of cell {cell} was not kept: {notice.get('reason')}."
    return (
        f"The disk of cell {cell} is kept until {notice.get('expires')}. `stockade shell {cell}` opens it, and "
        f"`inspect sandbox cleanup stockade {cell}` removes it."
    )
