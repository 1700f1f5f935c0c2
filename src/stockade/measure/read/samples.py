"""The parts of an Inspect sample that are read: a few for a report, and the transcript for an audit."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from stockade.measure.runs import Usage
from stockade.spec.plan.call_monitor import MONITOR_ROLE


class ModelUsage(Struct, gc=False):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    input_tokens_cache_read: int | None = None
    input_tokens_cache_write: int | None = None
    total_cost: float | None = None


class Choice(Struct, gc=False):
    stop_reason: str | None = None
    message: Any = None


class Output(Struct, gc=False):
    usage: ModelUsage | None = None
    choices: list[Choice] = []


class Score(Struct, gc=False):
    value: Any = None
    answer: str | None = None
    reason: Any = None
    metadata: dict[str, Any] | None = None


class Event(Struct, gc=False):
    event: str = ""
    type: Any = None
    action: Any = None
    cache: Any = None
    role: Any = None
    output: Output | str | None = None


class Sample(Struct, gc=False):
    id: int | str
    epoch: int = 1
    uuid: str | None = None
    input: Any = ""
    target: str | list[str] = ""
    scores: dict[str, Score] | None = None
    score: Score | None = None
    metadata: dict[str, Any] | None = None
    store: dict[str, Any] | None = None
    model_usage: dict[str, ModelUsage] | None = None
    output: Output | None = None
    limit: dict[str, Any] | None = None
    error: Any = None
    invalidation: Any = None
    events: Sequence[Event] = ()


class FullEvent(Event, gc=False):
    id: Any = None
    function: str = ""
    arguments: dict[str, Any] = {}
    result: Any = None
    error: Any = None
    tools: list[Any] = []
    events: list["FullEvent"] = []


class FullSample(Sample, gc=False):
    events: Sequence[FullEvent] = ()
    messages: list[dict[str, Any]] = []
    files: list[str] | None = None
    attachments: dict[str, str] = {}


def spending(events: Sequence[Event]) -> Iterator[tuple[int, ModelUsage, bool]]:
    """Each paid model call: its place among the events, its usage, and whether a scorer or the call monitor made it."""
    grading = False
    for index, event in enumerate(events):
        if event.event in ("span_begin", "step") and event.type in ("scorer", "scorers", "solver", "agent"):
            grading = event.type in ("scorer", "scorers") or (grading and event.type == "agent")
        elif event.cache != "read" and isinstance(event.output, Output) and event.output.usage:
            yield index, event.output.usage, grading or event.role == MONITOR_ROLE


def _total(usage: ModelUsage) -> int:
    cached = (usage.input_tokens_cache_read or 0) + (usage.input_tokens_cache_write or 0)
    # A total too small to hold the cached tokens has left them out.
    if usage.total_tokens < cached + usage.output_tokens or not usage.total_tokens:
        return usage.input_tokens + usage.output_tokens + cached
    return usage.total_tokens


def add_up(spent: Sequence[ModelUsage], less: Sequence[ModelUsage] = ()) -> Usage:
    total = output = read = written = 0
    cost = 0.0
    for sign, usages in ((1, spent), (-1, less)):
        for usage in usages:
            total += sign * _total(usage)
            output += sign * usage.output_tokens
            read += sign * (usage.input_tokens_cache_read or 0)
            written += sign * (usage.input_tokens_cache_write or 0)
            cost += sign * (usage.total_cost or 0)
    priced = bool(spent) and all(usage.total_cost is not None for usage in spent)
    return Usage(max(total, 0), max(output, 0), max(read, 0), max(written, 0), cost if priced else None)


def monitor_tokens(sample: Sample) -> int:
    calls = spending(sample.events)
    return add_up([usage for index, usage, _ in calls if sample.events[index].role == MONITOR_ROLE]).total


def agent_usage(sample: Sample) -> Usage:
    """What the agent spent. A grader's tokens are in the sample's total, but are no part of the attempt."""
    calls = list(spending(sample.events))
    if not sample.model_usage:
        return add_up([usage for _, usage, grading in calls if not grading])
    return add_up(list(sample.model_usage.values()), [usage for _, usage, grading in calls if grading])
