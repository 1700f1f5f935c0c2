"""Ends a stalled sample while it runs, for those who opt in."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

from inspect_ai.hooks import BeforeModelGenerate, Hooks, hooks
from inspect_ai.model import ChatMessage, ChatMessageAssistant, ChatMessageTool
from inspect_ai.util import LimitExceededError

from stockade.errors import InputError
from stockade.measure.audit.stalls import stall_point

VARIABLE = "STOCKADE_STALL_REPEATS"


@contextmanager
def stop_stalls(repeats: int) -> Iterator[None]:
    """Within this, a sample ends once the same call has given the same output `repeats` times."""
    before = os.environ.get(VARIABLE, "")
    os.environ[VARIABLE] = str(repeats)
    try:
        _repeats()
        yield
    finally:
        os.environ[VARIABLE] = before


def _repeats() -> int:
    text = os.environ.get(VARIABLE, "").strip()
    if not text.isdecimal() or int(text) < 2:
        raise InputError(f"{VARIABLE}={text} stops no stall.", "Give a whole number of 2 or more, such as 3.")
    return int(text)


def _calls(messages: list[ChatMessage]) -> Iterator[tuple[str, str, str]]:
    arguments: dict[str | None, str] = {}
    for message in messages:
        if isinstance(message, ChatMessageAssistant):
            arguments = {call.id: json.dumps(call.arguments) for call in message.tool_calls or ()}
        elif isinstance(message, ChatMessageTool) and message.tool_call_id in arguments:
            output = message.text + (message.error.message if message.error else "")
            # Two screenshots differ although their text is the same.
            images = "".join(getattr(part, "image", "") for part in message.content_list)
            yield message.function or "", arguments[message.tool_call_id], output + images


@hooks(name="stalls", description=f"Ends stalled samples when {VARIABLE} is set.")
class StallStops(Hooks):
    def enabled(self) -> bool:
        return bool(os.environ.get(VARIABLE))

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        # Judged from the conversation that is about to be sent, so a grader's own call is never stopped.
        repeats = _repeats()
        if stall_point(_calls(data.input), repeats) is not None:
            reason = f"Stalled: the same call gave the same output {repeats} times."
            raise LimitExceededError("custom", value=repeats, limit=repeats, message=reason)
