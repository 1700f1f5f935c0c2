"""Reads what one sandbox made of each sample: its scores, its commands, and what the box refused."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from inspect_ai.event import SandboxEvent, ToolEvent
from inspect_ai.log import EvalSample, read_eval_log_samples
from inspect_ai.scorer import Target
from pydantic_core import to_jsonable_python

from stockade.programme.parity.result import Outcome

_LONGEST = 2000
_SHORTEST_TARGET = 6  # a shorter one turns up in output by chance


class Attempt(NamedTuple):
    sample: str
    epoch: int


class Command(NamedTuple):
    text: str
    occurrence: int  # so that two transcripts line up even where one has a command more


class Answer(NamedTuple):
    status: str
    output: str

    @property
    def succeeded(self) -> bool:
        return self.status in ("status 0", "no error")


@dataclass(frozen=True)
class Try:
    outcome: Outcome
    answers: dict[Command, Answer]  # in the order in which they came
    isolation: str | None
    refused: dict[str, str]  # each reason, and its kind
    is_blind: bool = False  # a replay, of a sample with a target, in which no tool was seen to show that target


def read_tries(log: Path, *, replayed: bool) -> dict[Attempt, Try]:
    samples = read_eval_log_samples(log, all_samples_required=False, resolve_attachments="core")
    return {Attempt(str(sample.id), sample.epoch): _try_of(sample, replayed) for sample in samples}


def _try_of(sample: EvalSample, replayed: bool) -> Try:
    values = {name: score.value for name, score in (sample.scores or {}).items()}
    # A stopped sample's score is withdrawn by making it NaN.
    scores = {name: value for name, value in values.items() if not (isinstance(value, float) and math.isnan(value))}
    error = sample.error.message[:_LONGEST] if sample.error else None
    outcome = Outcome(
        scores={} if error else to_jsonable_python(scores, inf_nan_mode="strings"),
        error=error,
        saw_target=_saw_target(sample) if replayed else None,
    )
    seen: Counter[str] = Counter()
    answers = {}
    for text, answer in _commands(sample):
        seen[text] += 1
        answers[Command(text, seen[text])] = answer
    cell = sample.metadata.get("stockade") or {}
    refused = {each["reason"]: each["kind"] for each in cell.get("limited_by") or ()}
    is_blind = replayed and any(Target(sample.target)) and not outcome.saw_target
    return Try(outcome, answers, cell.get("isolation"), refused, is_blind)


def _saw_target(sample: EvalSample) -> bool | None:
    """Once a tool has been given the target, as `submit` is, that tool or a later one may only be saying it back."""
    targets = [each.casefold() for each in Target(sample.target) if len(each) >= _SHORTEST_TARGET]
    calls = [(_text(each.arguments), _text(each.result)) for each in sample.events if isinstance(each, ToolEvent)]
    if not targets:
        return None
    for given, result in calls:
        targets = [target for target in targets if target not in given]
        if any(target in result for target in targets):
            return True
    return False


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        return "\n".join(map(_text, value.values() if isinstance(value, dict) else value))
    return str(getattr(value, "text", value)).casefold()


def _commands(sample: EvalSample) -> Iterator[tuple[str, Answer]]:
    for event in sample.events:
        if isinstance(event, SandboxEvent) and event.action != "write_file":
            text = f"{event.cmd} <<< {event.input}" if event.cmd and event.input else event.cmd or f"read {event.file}"
            yield text[:_LONGEST], Answer(f"status {event.result or 0}", (event.output or "")[:_LONGEST])
        elif isinstance(event, ToolEvent):
            # A command that timed out or could not start leaves no event of its own, and only its tool's error tells.
            failure = Answer(f"{event.error.type} error", event.error.message[:_LONGEST]) if event.error else None
            yield f"{event.function}({event.arguments})"[:_LONGEST], failure or Answer("no error", "")
