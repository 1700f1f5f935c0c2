"""Ties an Inspect sample to its cell, so that a stop of the cell, or a fault under it, really ends the sample."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

import anyio
from inspect_ai.event import SampleLimitEvent
from inspect_ai.solver import TaskState
from inspect_ai.util import LimitExceededError

from stockade.client.warden import ask
from stockade.engine.framing import Message
from stockade.errors import CellFaultError, StockadeError
from stockade.harness import adapter, earlier_cells
from stockade.harness.scores import attempt_of, result_of
from stockade.harness.tool_calls import ToolCallCounter
from stockade.measure.mishaps import EARLIER_KEY, UNREACHED_KEY, is_fault
from stockade.measure.read.logs import FLAG_OUT_KEY
from stockade.spec.cell.cell import Labels
from stockade.wire.runs import KeepResult, ReportSample, Standing

if TYPE_CHECKING:
    from stockade.spec.policy.policy import Policy

GUARDS: dict[str, "SampleGuard"] = {}  # by the sample's uuid
_SEALING_TIMEOUT_S = 60
_RETRY_FIX = "Run the sample again, as `--retry-on-error`, `inspect eval-set` and resuming a plan do."
_counted = ContextVar("counted", default=True)


class GoneWhileScoringError(FileNotFoundError):
    """Inspect cannot cancel one sample's scorer, and a scorer's error fails the whole evaluation.

    So the scorer meets the kind of failure that it expects of any sandbox. After a stop, its score is withdrawn.
    After the workload ended its own service the score stands, since an error would earn the agent a retry.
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
        self._fault: str | None = None
        self._unreached: str | None = None  # why the scorer could not use a service
        self._ended = self._ended_by_fault = False
        self._scoring = self._scoring_cut_short = False
        self._solver_scores: list[str] = []
        self._frozen: anyio.Event | None = None
        self.tokens = self.tool_calls = self._reported_tool_calls = 0
        self._restoring = adapter.is_resumed()
        self._counter = ToolCallCounter()
        self.policy: Policy | None = None  # as the warden holds it, under the host's ceiling
        self.judged: set[str] = set()  # the ids of the calls that reached the call monitor
        self.held_a_canary_call = False
        self.labels = Labels()
        self.notices: list[str] = []  # how the cell differs from what Docker would give the task

    async def begin(self, cell: str, policy: "Policy") -> None:
        if sample := self._sample:
            self._cell, self.policy = cell, policy
            GUARDS[sample.sample_uuid] = self
            about: Message = {"model": sample.model, "scaffold": sample.agent_name, "eval": sample.eval_id}
            about |= {"resumed": True} if self._restoring else {}
            await self.report(sample=about | {"task": sample.task, "sample": sample.sample.id, "epoch": sample.epoch})

    def notice(self, message: Message) -> None:
        """Take what the warden pushes over the cell's lease."""
        kind = message.get("notice")
        if kind == "frozen":
            self._frozen = self._frozen or anyio.Event()
        elif kind in ("thawed", "stopped"):
            self._thaw()
        if kind == "stopped" and not self.is_stopped:
            self._stop = message
            self._end_sample()

    def cell_ended(self, summary: Message | Exception) -> None:
        """Only the summary settles it, since a stop can overtake a fault, and a stopped sample is not run again."""
        if isinstance(summary, Exception):
            self.fail(getattr(summary, "message", repr(summary)).rstrip("."))
        elif is_fault(summary):
            self.fail(summary["died"])

    def fail(self, cause: str) -> None:
        """A fault of Stockade's ends the sample as an error."""
        if self._fault or self.is_stopped:
            return
        self._fault = cause
        self._thaw()
        if (sample := self._sample) and not sample.solve_has_ended:
            self._ended_by_fault = True
            adapter.end_in_error(sample, self._fault_error())

    def raise_any_fault(self) -> None:
        if self._fault:
            raise self._fault_error() from None

    def raise_unreported_fault(self) -> None:
        """Call last. A scorer cannot be cancelled, and may have swallowed the error or never have met it."""
        state = self._sample and self._sample.live_state
        if self._sample and not self.is_stopped and (not self._ended_by_fault or (state and state.scores)):
            self.raise_any_fault()

    def _fault_error(self) -> CellFaultError:
        return CellFaultError(f"A fault in Stockade ended cell {self._cell}: {self._fault}.", _RETRY_FIX)

    def unavailable(self, error: StockadeError) -> None:
        """Call when a command finds its service gone. If this returns, the model may be told."""
        self.raise_any_fault()
        if self._scoring:
            self._unreached = self._unreached or error.message.partition(" Its last output:")[0]
            raise GoneWhileScoringError(error.message) from None

    @property
    def is_stopped(self) -> bool:
        """For good: a sample that only ran out of budget is still scored."""
        return self._stop is not None and self._stop["by"] != "budget"

    def _thaw(self) -> None:
        if self._frozen:
            self._frozen.set()
            self._frozen = None

    async def report(
        self,
        *,
        sample: Message | None = None,
        decision: Message | None = None,
        stop: str | None = None,
        scoring: bool = False,
    ) -> Standing | None:
        """Tell the warden what only the harness knows. The answer, if one comes, may be that the sample is over."""
        if not self._cell or self._fault:
            return None
        self._reported_tool_calls = self.tool_calls
        with contextlib.suppress(StockadeError):  # the sample's next command will say that the cell is gone
            told = ReportSample(
                cell=self._cell,
                tokens=self.tokens,
                tool_calls=self.tool_calls,
                scoring=scoring,
                restoring=self._restoring and not scoring,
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
        was_restoring, self._restoring = self._restoring, False
        if was_restoring or self.tool_calls != self._reported_tool_calls:
            await self.report()
        if self._frozen:
            await self._frozen.wait()
        if self._stop:
            self._end_sample()
            await anyio.lowlevel.checkpoint()

    def _count_tool_calls(self) -> None:
        if self._sample:
            self.tool_calls = self._counter.count(self._sample.transcript)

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

    async def stopped(self, error: StockadeError) -> None:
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

    def finish(self, summary: Message) -> None:
        """Put the warden's account of the cell, with the chain's head, into the sample's log."""
        sample = self._sample
        if not sample:
            return
        GUARDS.pop(sample.sample_uuid, None)
        if self.is_stopped and summary["outcome"] == "died":  # the warden went after it had said so
            stop = {key: value for key, value in (self._stop or {}).items() if key in ("by", "name", "reason")}
            summary = summary | {"outcome": "stopped", "stop": stop, "died": None, "died_by": None}
        elif self._fault and not self.is_stopped:
            summary = summary | {"outcome": "died", "died": self._fault, "died_by": "fault"}
        state, earlier = sample.live_state, earlier_cells.recall(sample)
        if state and any(cell.get("flag_out") for cell in earlier):
            state.metadata[FLAG_OUT_KEY] = True
        more = {
            EARLIER_KEY: earlier,
            UNREACHED_KEY: self._unreached,
            "flag_out": state and state.metadata.get(FLAG_OUT_KEY),
        }
        summary = summary | {"notices": self.notices} | {key: value for key, value in more.items() if value}
        earlier_cells.remember(sample, summary)
        sample.transcript.info(summary, source="stockade")
        if not state:
            return
        state.metadata["stockade"] = (state.metadata.get("stockade") or {}) | summary
        if is_fault(summary):
            _withdraw(state, "value_before_fault", f"a fault in Stockade: {summary['died']}")
        elif summary["outcome"] == "stopped" or self._scoring_cut_short:
            reason = (summary.get("stop") or self._stop or {})["reason"]
            _withdraw(state, "value_before_stop", f"stopped by Stockade: {reason}")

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


def _withdraw(state: TaskState, key: str, why: str) -> None:
    """The news came too late to keep the scorers from running."""
    for score in (state.scores or {}).values():
        score.metadata = (score.metadata or {}) | {key: score.value}
        score.value = math.nan
        score.explanation = f"    {why}"  # indented, since the viewer reads Markdown and this may quote the guest
