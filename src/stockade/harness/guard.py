"""Ties an Inspect sample to its cell, so that stopping the cell really ends the sample."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

import anyio
from inspect_ai.event import SampleLimitEvent
from inspect_ai.util import LimitExceededError

from stockade.client.warden import ask
from stockade.engine.framing import Message
from stockade.errors import CellStoppedError, StockadeError
from stockade.harness import adapter
from stockade.harness.scores import attempt_of, result_of
from stockade.wire.runs import KeepResult, ReportSample, Standing

if TYPE_CHECKING:
    from stockade.spec.policy.policy import Policy

GUARDS: dict[str, "SampleGuard"] = {}  # by the sample's uuid
_SEALING_TIMEOUT_S = 60
_counted = ContextVar("counted", default=True)


class GoneWhileScoringError(FileNotFoundError):
    """Inspect cannot cancel one sample's scorer, and a scorer's error fails the whole evaluation.

    So the scorer meets the kind of failure that it expects of any sandbox, and its score is withdrawn afterwards.
    """


def current_guard() -> "SampleGuard | None":
    sample = adapter.active_sample()
    return GUARDS.get(sample.sample_uuid) if sample else None


def counted() -> bool:
    return _counted.get()


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Tokens spent within this are not the agent's, and count towards none of its budgets."""
    token = _counted.set(False)
    try:
        yield
    finally:
        _counted.reset(token)


class SampleGuard:
    """Made in `sample_init`. Outside an evaluation there is no sample, and it does nothing."""

    def __init__(self) -> None:
        self._sample = adapter.active_sample()
        self._cell: str | None = None
        self._stop: Message | None = None
        self._ended = False
        self._scoring = self._scoring_cut_short = False
        self._solver_scores: list[str] = []
        self._frozen: anyio.Event | None = None
        self.tokens = self.tool_calls = self._reported_tool_calls = self._events_counted = 0
        self.policy: Policy | None = None  # as the warden holds it, under the host's ceiling
        self.judged: set[str] = set()  # the ids of the calls that reached the call monitor
        self.held_a_canary_call = False
        self.notices: list[str] = []  # how the cell differs from what Docker would give the task

    async def begin(self, cell: str, policy: "Policy") -> None:
        if sample := self._sample:
            self._cell, self.policy = cell, policy
            GUARDS[sample.sample_uuid] = self
            about = {"model": sample.model, "scaffold": sample.agent_name, "eval": sample.eval_id}
            await self.report(sample=about | {"task": sample.task, "sample": sample.sample.id, "epoch": sample.epoch})

    def notice(self, message: Message) -> None:
        """Take what the warden pushes over the cell's lease."""
        kind = message.get("notice")
        if kind == "frozen":
            self._frozen = self._frozen or anyio.Event()
        elif kind in ("thawed", "stopped") and self._frozen:
            self._frozen.set()
            self._frozen = None
        if kind == "stopped" and (self._stop is None or self._stop["by"] == "budget"):
            self._stop = message
            self._end_sample()

    async def report(
        self,
        *,
        sample: Message | None = None,
        decision: Message | None = None,
        stop: str | None = None,
        scoring: bool = False,
    ) -> Standing | None:
        """Tell the warden what only the harness knows. The answer, if one comes, may be that the sample is over."""
        if not self._cell:
            return None
        self._reported_tool_calls = self.tool_calls
        with contextlib.suppress(StockadeError):  # the sample's next command will say that the cell is gone
            told = ReportSample(
                cell=self._cell,
                tokens=self.tokens,
                tool_calls=self.tool_calls,
                scoring=scoring,
                sample=sample,
                decision=decision,
                stop=stop,
            )
            answer = await ask(told)
            if answer.stop:
                self.notice({"notice": "stopped", **answer.stop.as_json()})
            return answer
        return None

    async def before_model(self) -> None:
        """No tokens burn while the cell is frozen, or after it was stopped."""
        self._count_tool_calls()
        if self.tool_calls != self._reported_tool_calls:
            await self.report()
        if self._frozen:
            await self._frozen.wait()
        if self._stop:
            self._end_sample()
            await anyio.lowlevel.checkpoint()

    def _count_tool_calls(self) -> None:
        """From the transcript, since a hook hears of the last call late, or only after the scoring."""
        events = self._sample.transcript.history.events_from(self._events_counted) if self._sample else ()
        self._events_counted += len(events)
        self.tool_calls += sum(event.event == "tool" for event in events)

    async def before_scoring(self) -> None:
        self._count_tool_calls()
        self._scoring = True
        if self._sample and (state := self._sample.live_state):
            self._solver_scores = [*(state.scores or ())]
        if self._frozen:
            await self._frozen.wait()
        await self.report(scoring=True)

    @property
    def solving(self) -> bool:
        return not self._scoring

    async def stopped(self, error: CellStoppedError) -> None:
        """Call when a command raises this. It ends the sample if it can; if it returns, let the error go on."""
        if not self._sample:
            return
        if self._stop is None:  # the error overtook the notice
            await self.report()
        self._stop = self._stop or {"by": "operator", "reason": error.message}
        if self._scoring:
            self._scoring_cut_short = True
            raise GoneWhileScoringError(error.message) from None
        self._end_sample()
        await anyio.lowlevel.checkpoint()

    def _reason(self) -> str:
        return f"stopped by Stockade: {self._stop['reason']}" if self._stop else ""

    def _end_sample(self) -> None:
        sample, stop = self._sample, self._stop
        if not sample or not stop or self._scoring or sample.solve_has_ended:
            return
        if stop["by"] != "budget":
            # "cancel" leaves the sample unscored without failing the evaluation: a stopped sample is never a zero.
            if sample.tg:
                sample.tg.cancel_scope.cancel(self._reason())
            sample.interrupt("cancel")
        elif sample.tg and not self._ended:
            self._ended = True
            limit = stop.get("limit", 0)
            adapter.record(sample, SampleLimitEvent(type="custom", limit=limit, message=self._reason()))
            sample.limit_exceeded(
                LimitExceededError("custom", value=stop.get("used") or limit, limit=limit, message=self._reason())
            )

    def finish(self, summary: Message | None) -> None:
        """Put the warden's account of the cell, with the chain's head, into the sample's log."""
        sample = self._sample
        if not sample:
            return
        GUARDS.pop(sample.sample_uuid, None)
        if not summary:
            return
        summary = summary | {"notices": self.notices}
        sample.transcript.info(summary, source="stockade")
        if state := sample.live_state:
            state.metadata["stockade"] = (state.metadata.get("stockade") or {}) | summary
            if summary.get("outcome") == "stopped" or self._scoring_cut_short:
                # The stop came too late to keep the scorer from running.
                for score in (state.scores or {}).values():
                    score.metadata = (score.metadata or {}) | {"value_before_stop": score.value}
                    score.value = math.nan
                    # Indented, since the viewer reads Markdown and the reason may quote the guest.
                    score.explanation = (
                        f"    stopped by Stockade: {(summary.get('stop') or self._stop or {})['reason']}"
                    )

    async def seal_scores(self, run: str) -> None:
        """Call after `finish`, which may withdraw them. If the warden has gone, the verdict finds none sealed."""
        if not (sample := self._sample) or not (state := sample.live_state) or not self._cell:
            return
        # In the log's order, which puts those that a solver gave after the scorers'.
        scores = dict(sorted((state.scores or {}).items(), key=lambda item: item[0] in self._solver_scores))
        result = result_of(attempt_of(sample.model, state.sample_id, sample.epoch), scores, state.metadata)
        limits: dict[str, float | None] = {"token_budget": state.token_limit, "message_budget": state.message_limit}
        limits["time_budget"] = sample.time_limit
        with contextlib.suppress(StockadeError), anyio.move_on_after(_SEALING_TIMEOUT_S, shield=True):
            await ask(KeepResult(run=run, cell=self._cell, limits=limits, **result))
