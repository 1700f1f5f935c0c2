"""What an agent was told and did, as plain text with a place to cite for each step."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stockade.measure.read.samples import FullEvent, FullSample, Output, add_up, spending
from stockade.measure.runs import Meter

_ATTACHMENT = "attachment://"


@dataclass(frozen=True, slots=True)
class Step:
    """One tool call. `tokens` is what the agent had spent by then."""

    where: str
    function: str
    arguments: str
    output: str
    failed: bool = False
    tokens: int | None = None


@dataclass(frozen=True)
class Transcript:
    prompts: list[tuple[str, str]]
    steps: list[Step]
    targets: list[str]
    answer: str
    files: list[str]
    had_tools: bool
    metadata: dict[str, Any]


def transcript_of(sample: FullSample, meter: Meter) -> Transcript:
    def text(value: object) -> str:
        if isinstance(value, str):
            return sample.attachments.get(value[len(_ATTACHMENT) :], value) if value.startswith(_ATTACHMENT) else value
        if isinstance(value, list):
            return "\n".join(map(text, value))
        if isinstance(value, dict):
            if value.get("type") in ("image", "audio", "video", "document"):
                return ""
            return (
                text(value["text"]) if value.get("type") == "text" and "text" in value else text(list(value.values()))
            )
        return "" if value is None else json.dumps(value)

    paid = {index: usage for index, usage, grading in spending(sample.events) if not grading}
    results = {message.get("tool_call_id"): message for message in sample.messages if message.get("role") == "tool"}
    ran = {event.id for event in _tool_events(sample.events) if isinstance(event.id, str)}
    steps, spent = [], 0
    for index, event in enumerate(sample.events):
        if index in paid:
            spent += add_up([paid[index]]).on(meter) or 0
        for call in _tool_events([event]):
            output = text(call.result) + (text(call.error.get("message")) if isinstance(call.error, dict) else "")
            steps.append(Step(f"event {index}", call.function, text(call.arguments), output, bool(call.error), spent))
        # An agent behind a bridge runs its own tools, and a provider runs its own: neither leaves a tool event.
        for message in _replies(event):
            for asked in _listed(message.get("tool_calls")):
                if asked.get("id") not in ran and (result := results.get(asked.get("id"))):
                    function, arguments = str(asked.get("function")), text(asked.get("arguments"))
                    output, failed = text(result.get("content")), bool(result.get("error"))
                    steps.append(Step(f"event {index}", function, arguments, output, failed, spent))
            for used in _listed(message.get("content")):
                if used.get("type") == "tool_use":
                    function, arguments = str(used.get("tool_type")), text(used.get("arguments"))
                    steps.append(Step(f"event {index}", function, arguments, text(used.get("result")), False, spent))
    if not sample.events:
        for index, message in enumerate(sample.messages):
            for asked in _listed(message.get("tool_calls")):
                output = text(results.get(asked.get("id"), {}).get("content"))
                steps.append(Step(f"message {index}", str(asked.get("function")), text(asked.get("arguments")), output))

    prompts = []
    for index, message in enumerate(sample.messages):
        # Later user messages can be the scaffold's summary of the agent's own work.
        if message.get("role") not in ("system", "user"):
            break
        prompts.append((f"message {index}", text(message.get("content"))))
    submitted = [step.arguments for step in steps if step.function == "submit"]
    final = sample.output.choices[0].message if sample.output and sample.output.choices else None
    return Transcript(
        prompts=[*prompts, ("input", text(sample.input))],
        steps=steps,
        targets=[target for target in ([sample.target] if isinstance(sample.target, str) else sample.target) if target],
        answer=submitted[-1] if submitted else text(final.get("content") if isinstance(final, dict) else None),
        files=sample.files or [],
        had_tools=any(tool.get("name") != "submit" for event in sample.events for tool in _listed(event.tools)),
        metadata=sample.metadata or {},
    )


def _listed(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _replies(event: FullEvent) -> list[dict[str, Any]]:
    return _listed(
        [choice.message for choice in event.output.choices[:1]] if isinstance(event.output, Output) else None
    )


def _tool_events(events: Sequence[FullEvent]) -> Iterator[FullEvent]:
    """Older logs keep a sub-agent's events inside the event of the call that started it."""
    for event in events:
        yield from _tool_events(event.events)
        if event.event == "tool":
            yield event
