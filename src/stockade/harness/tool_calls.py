"""Counts a sample's tool calls from its transcript, since a hook hears of the last one late, or after the scoring."""

from inspect_ai.event import Event, ModelEvent
from inspect_ai.log import Transcript


class ToolCallCounter:
    def __init__(self) -> None:
        self._count = self._events_read = 0
        self._unanswered: list[Event] = []

    def count(self, transcript: Transcript) -> int:
        new = transcript.history.events_from(self._events_read)
        self._events_read += len(new)
        events, self._unanswered = [*self._unanswered, *new], []
        for event in events:
            if event.event == "tool":
                self._count += "bridge" not in (event.metadata or {})
            elif isinstance(event, ModelEvent) and event.requested_model is not None:
                # A bridged agent runs its own tools, so its calls show only in what the model answered.
                if event.pending:
                    self._unanswered.append(event)
                elif event.output.choices:
                    self._count += len(event.output.message.tool_calls or ())
        return self._count
