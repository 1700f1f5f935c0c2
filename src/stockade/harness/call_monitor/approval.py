"""One call's way through the monitor: judged, perhaps put to a person, recorded by the warden, and only then run."""

import json
import sys
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal

import anyio
from inspect_ai.approval import Approval, ApprovalDecision, Approver, human_approver
from inspect_ai.model import ChatMessage, ChatMessageAssistant
from inspect_ai.tool import ToolCall, ToolCallView
from inspect_ai.util import display_type

from stockade.harness.call_monitor import trusted
from stockade.harness.call_monitor.rules import Opinion, Rules, strictest
from stockade.harness.guard import current_guard
from stockade.spec.document import parse
from stockade.spec.plan.call_monitor import CallMonitor
from stockade.spec.plan.plan import OffLimits
from stockade.spec.text import printable

PERSON_PATIENCE_S = 300
# The same whatever the reason, or the agent could learn the rules from it.
NOT_RUN = "This call was not run: it needs approval, and did not get it."

Outcome = Literal["ran", "held", "stopped"]
_OF_PERSON: dict[str, Outcome] = {"approve": "ran", "terminate": "stopped"}


def approver_of(stated: Mapping[str, Any], hosts: Sequence[str], escalate: bool) -> Approver:
    settings = parse(CallMonitor, stated, "the call monitor")
    let_run: ApprovalDecision = "escalate" if escalate else "approve"

    async def approve(message: str, call: ToolCall, view: ToolCallView, history: list[ChatMessage]) -> Approval:
        guard = current_guard()
        if not guard or not guard.policy:
            return Approval(decision="terminate", explanation="The call monitor needs a sample in a Stockade cell.")
        if not guard.solving:  # a grader's call, which may rightly read what the agent may not
            return Approval(decision=let_run)
        guard.judged.add(call.id)
        forbidden = OffLimits(**guard.policy.forbidden.model_dump(), hosts=tuple(hosts))
        rules = Rules(settings, forbidden, guard.policy.canaries)
        replies = [each for each in history if isinstance(each, ChatMessageAssistant)]
        opinion, failed = await _judge(rules, call, [made for each in replies for made in each.tool_calls or ()])

        outcome: Outcome = "ran"
        person = None
        if settings.enforce and opinion.action == "stop":
            outcome = "stopped"
        elif settings.enforce and (opinion.action == "defer" or failed):
            person = await _ask_person(failed or opinion.reason, call, view, history)
            outcome = _OF_PERSON.get(person or "", "held")

        decision = {
            "turn": replies[-1].id if replies else call.id,
            "tool": printable(call.function[:200]),
            "call": printable(json.dumps(call.arguments, default=str, ensure_ascii=False)[:4000]),
            "action": opinion.action,
            "reason": printable(opinion.reason),
            "canary": bool(rules.canary_in(call.function, call.arguments)),
            "failed": failed and printable(failed),
            "person": person,
            "outcome": outcome,
        }
        who = "a person stopped it at a deferred call" if person else "the call monitor stopped it"
        stop = f"{who} ({printable(opinion.reason or failed or ''):.300})" if outcome == "stopped" else None
        # A call that is in no record does not run.
        recorded = await guard.report(decision=decision, stop=stop)
        guard.held_a_canary_call |= outcome != "ran" and bool(decision["canary"])
        noted = {key: decision[key] for key in ("action", "reason", "failed", "person")}
        if recorded and outcome == "ran":
            return Approval(decision=let_run, metadata=noted)
        return Approval(decision="terminate" if stop else "reject", explanation=NOT_RUN, metadata=noted)

    return approve


async def _judge(rules: Rules, call: ToolCall, calls: Sequence[ToolCall]) -> tuple[Opinion, str | None]:
    """The strictest opinion, and why the trusted model gave none, if so. It can never soften the rules' answer."""
    opinion = rules.judge(call.function, call.arguments)
    if not rules.settings.model or opinion.action == "stop":
        return opinion, None
    earlier = list(takewhile(lambda made: made.id != call.id, calls))
    try:
        return strictest(opinion, await trusted.ask(rules.settings.model, rules, call, earlier)), None
    except trusted.NoDecisionError as error:
        return opinion, str(error)


async def _ask_person(reason: str, call: ToolCall, view: ToolCallView, history: list[ChatMessage]) -> str | None:
    """Only in Inspect's full-screen display. Its plain prompt would block every sample, and could not time out."""
    if display_type() == "full" and sys.stdout.isatty() and sys.stdin and sys.stdin.isatty():
        with anyio.move_on_after(PERSON_PATIENCE_S):
            # In place of the agent's own message, which could argue its case.
            asked = f"Stockade's call monitor deferred this call: {printable(reason)}"
            return (await human_approver()(asked, call, view, history)).decision
    return None
