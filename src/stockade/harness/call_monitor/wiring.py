"""Puts a plan's call monitor before every tool call, and stops a sample whose scaffold goes round it.

Inspect imports this at every start, so the work lies in other modules.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from inspect_ai import Task
from inspect_ai.approval import ApprovalPolicy, Approver, approver
from inspect_ai.hooks import BeforeModelGenerate, Hooks, SampleEvent, hooks
from inspect_ai.util import LimitExceededError

from stockade.harness import adapter
from stockade.harness.guard import GUARDS, SampleGuard, current_guard

if TYPE_CHECKING:
    from stockade.spec.plan.plan import Plan

APPROVER = "stockade/monitor"
_NEVER_RAN = ("parsing", "approval", "cancelled")  # errors with which Inspect can end a call before any approver
_monitored: list["Plan"] = []


@approver(name="monitor")
def monitor(settings: dict[str, Any], hosts: Sequence[str] = (), escalate: bool = False) -> Approver:
    """Judge each tool call before it runs: allow, audit, defer or stop.

    Args:
        settings: A plan's `containment.monitor`.
        hosts: The hosts that the plan forbids. Paths, commands and canaries come from the cell's own policy.
        escalate: Pass a call that may run on to the next approver, rather than approving it.
    """
    from stockade.harness.call_monitor.approval import approver_of

    return approver_of(settings, hosts, escalate)


@contextlib.contextmanager
def monitored(plan: "Plan", task: Task) -> Iterator[list[ApprovalPolicy] | None]:
    """Gives `approval` for `eval`, where it replaces the task's own approvers. So those follow the monitor."""
    terms = plan.containment
    if not terms.monitor:
        yield None
        return
    adapter.require(adapter.MONITOR, adapter.SAMPLES)  # Inspect would swallow the error of a hook
    first = monitor(terms.monitor.model_dump(mode="json"), list(terms.forbidden.hosts), bool(task.approval))
    _monitored.append(plan)
    try:
        yield [ApprovalPolicy(first, "*"), *(task.approval or ())]
    finally:
        _monitored.pop()


@hooks(name="stockade_monitor", description="Stops a sample whose tool calls do not reach the call monitor.")
class BypassGuard(Hooks):
    """`react(approval=...)` and `execute_tools(approval=...)` replace every approver, ours included."""

    def enabled(self) -> bool:
        return bool(_monitored)

    def needs_full_sample(self) -> bool:
        return False

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        if data.tools and (guard := current_guard()) and guard.solving and adapter.first_approver() != APPROVER:
            reason = "the scaffold's own approvers replace the call monitor"
            await _stop(guard, reason)
            # The one exception that Inspect lets a hook raise.
            raise LimitExceededError("operator", value=1, limit=0, message=f"Stopped by Stockade: {reason}.")

    async def on_sample_event(self, data: SampleEvent) -> None:
        event, guard = data.event, GUARDS.get(data.sample_id)
        if event.event != "tool" or not guard or not guard.solving or event.id in guard.judged:
            return
        if not event.error or event.error.type not in _NEVER_RAN:
            await _stop(guard, "a tool call ran without reaching the call monitor")


async def _stop(guard: SampleGuard, reason: str) -> None:
    await guard.report(decision={"outcome": "bypassed", "reason": reason}, stop=reason)
