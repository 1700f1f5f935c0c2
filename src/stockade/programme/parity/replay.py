"""A model that says again what a log's model said, so that a comparison costs no tokens."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from inspect_ai.event import Event, ModelEvent, SpanBeginEvent, StepEvent
from inspect_ai.log import read_eval_log, read_eval_log_samples
from inspect_ai.model import Model, ModelOutput, get_model
from inspect_ai.util import LimitExceededError

from stockade.errors import InputError
from stockade.harness import adapter
from stockade.programme.parity.tries import Attempt


class Replay:
    def __init__(self, log: Path) -> None:
        adapter.require(adapter.SAMPLES)
        if not log.is_file():
            raise InputError(f"--replay {log}: no such file.", "Give an Inspect log.")
        try:
            spec = read_eval_log(log, header_only=True).eval
            samples = read_eval_log_samples(log, all_samples_required=False, resolve_attachments="core")
            self.said = {
                Attempt(str(each.id), each.epoch): said
                for each in samples
                # One that broke before the model spoke would do nothing on both sides, and so agree.
                if (said := [*_said(each.events, spec.model, log)]) or not each.error
            }
        except InputError:
            raise
        except Exception as error:  # Inspect's readers raise whatever their parsers do
            raise InputError(f"--replay {log}: not a readable Inspect log ({error!r:.200}).", "Give one.") from None
        if not any(self.said.values()):
            fix = "Leave out --replay: a solver that needs no model runs as it is."
            raise InputError(f"--replay {log}: it holds no answer of {spec.model}.", fix)
        self.model_name = spec.model
        self._given: Counter[str] = Counter()

    def model(self) -> Model:
        return get_model("mockllm/replay", custom_outputs=self._next, memoize=False)

    def _next(self, *_: object) -> ModelOutput:
        sample = adapter.active_sample()
        assert sample
        said, given = self.said.get(Attempt(str(sample.sample.id), sample.epoch), []), self._given[sample.sample_uuid]
        if given == len(said):  # as a limit, so that the sample is still scored
            raise LimitExceededError("custom", value=given, limit=given, message="The log holds no more answers.")
        self._given[sample.sample_uuid] += 1
        return said[given].model_copy(deep=True)


def _said(events: list[Event], model: str, log: Path) -> Iterator[ModelOutput]:
    scoring = False
    for event in events:
        scoring |= isinstance(event, SpanBeginEvent | StepEvent) and event.type == "scorer"
        if isinstance(event, ModelEvent) and event.model == model and not (event.error or event.role):
            if scoring:
                raise InputError(
                    f"--replay {log}: its scorer asked {model}, and a replayed grade would hide any difference.",
                    "Compare with --model, or give the scorer a model of its own.",
                )
            yield event.output
