"""Supervises one cell: what it has used and set off, and the ways of holding or stopping it."""

import asyncio
import contextlib
import functools
import logging
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from stockade.errors import CellStoppedError, InputError, StockadeError
from stockade.evidence.chain import now_ns
from stockade.evidence.events import Fields
from stockade.evidence.folder import CAPTURES
from stockade.evidence.minimise import minimise
from stockade.spec.digests import digest_of
from stockade.spec.policy.policy import Policy
from stockade.warden.supervision import capture
from stockade.warden.supervision.box_limits import BoxLimits
from stockade.warden.supervision.cell_record import CellRecord
from stockade.warden.supervision.meters import REPORTED, Meter, Overrun
from stockade.warden.supervision.record import UNRECORDED_FIX, Record
from stockade.warden.supervision.rules import RISK_OF, CellRules, RunRules, Signal
from stockade.wire.notes import Notice
from stockade.wire.spread import First

if TYPE_CHECKING:
    from stockade.cell.cell import Cell

KEPT_SIGNALS = 100  # of each trigger
REPEAT_ALERT_S = 60
SCORING_COMMANDS = 1000
SILENCE_S = 90
HOLD_PATIENCE_S, FREEZE_PATIENCE_S = 5, 30

log = logging.getLogger(__name__)


class CellSupervisor:
    def __init__(self, cell: "Cell", policy: Policy, record: Record, rules: RunRules) -> None:
        self.cell, self.policy, self._record = cell, policy, record
        self._loop = asyncio.get_running_loop()
        labels = cell.labels
        sample = cell.id if labels.sample is None else digest_of([labels.task, labels.sample])
        self.rules = CellRules(rules, cell.id, sample, cell.slowness)
        self.meter = Meter(policy.budgets)
        self.events = CellRecord(record, cell.id, policy.budgets.evidence)
        self.counts = self.events.counts
        self._box_limits = BoxLimits(policy.budgets, cell.cell_config.spec.services)
        self.signals: Counter[str] = Counter()
        self.reached: Counter[str] = Counter()  # real hosts and the credentials spent on them, for an incident
        self.limits_met: list[str] = []
        self.captures: list[Fields] = []
        self.cut_off = {"egress_closed": False, "credentials_revoked": False}
        self.stop: Fields | None = None
        self.scoring = False
        self.held = False
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.summary: asyncio.Future[Fields] = self._loop.create_future()
        self._gaps = self._scoring_commands = 0
        self._recent: deque[tuple[str, Fields]] = deque(maxlen=200)
        self._alerted: dict[str, float] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._work: set[asyncio.Task[None]] = set()
        self._leaving = self._silenced = False
        self.holding: asyncio.Task[None] | None = None
        wall_clock = policy.budgets.wall_clock
        self._after("wall_clock", wall_clock, self.exceed, self.meter.overrun("wall_clock", wall_clock))

    @property
    def state(self) -> str:
        if self.stop:
            return "scoring" if self.stop["by"] == "budget" else "stopped"
        return "running" if self.thawed.is_set() else "frozen"

    def observe(self, kind: str, ring: str, fields: Fields) -> None:
        """Rules see every event, and see it whole, even when a flood keeps it out of the record."""
        now = self._loop.time()
        signals = list(self.rules.signals(kind, fields, now))
        if any(map(self._acts, signals)):
            self._hold()  # before anything that could wait for the disk
        self._gaps += kind in ("sensor.lost", "sensor.dropped")
        self._recent.append((kind, fields))
        self._note_reach(kind, fields)
        self._box_limits.see(kind, fields)
        wanted = ring == "warden" or any(self._worth_keeping(signal) for signal in signals)
        cause = self.events.keep(kind, ring, fields, now, wanted=wanted)
        for signal in signals:
            self._fire(signal, cause, now)

    def learn(self, first: First) -> None:
        for signal in self.rules.overtaken(first):
            self._fire(signal, None, self._loop.time())

    def _note_reach(self, kind: str, fields: Fields) -> None:
        if fields.get("allowed") and len(self.reached) < 1000:
            if kind == "credential":
                self.reached[f"credential {fields.get('name')} at {fields.get('host')}"] += 1
            elif fields.get("outside"):
                self.reached[f"{fields.get('host') or fields.get('address')}:{fields.get('port')}"] += 1

    def _worth_keeping(self, signal: Signal) -> bool:
        return self._acts(signal) or self.signals[signal.trigger] < KEPT_SIGNALS

    def _acts(self, signal: Signal) -> bool:
        if self.cell.is_faulty and signal.trigger == "sensor_loss":
            return False  # the cell is ending already, and a stop would keep its sample from running again
        action = getattr(self.policy.triggers, signal.trigger)
        can_freeze = self.thawed.is_set() and not self._leaving
        return self.state != "stopped" and (action == "stop" or (action == "freeze" and can_freeze))

    def _fire(self, signal: Signal, cause: int | None, now: float) -> None:
        name, action = signal.trigger, getattr(self.policy.triggers, signal.trigger)
        acts = self._acts(signal)
        alert = acts or (action != "record" and now >= self._alerted.get(name, 0.0))
        self.signals[name] += 1
        if not alert and self.signals[name] > KEPT_SIGNALS:
            return
        fields = minimise({"trigger": name, "action": action, "detail": signal.detail, "cause": cause}, longest=300)
        fields |= {"scoring": True} if self.scoring else {}
        self._record.add(self.cell.id, "trigger", fields, risk=RISK_OF[name], alert=alert)
        if alert:
            self._alerted[name] = now + REPEAT_ALERT_S
            self._notify("alert", fields)
        reason = f"the `{name}` trigger fired ({ascii(fields['detail'])[1:-1]})"
        if acts and action == "stop":
            self.halt("trigger", name, reason, preserve="disk", alert=False)
        elif acts:
            self.freeze("trigger", reason, self.policy.response.freeze_for)

    def report_limits(self) -> None:
        """The kernel refuses what would pass these budgets, and the cell goes on. Say so, once for each."""
        if self._leaving:
            return
        workload, disk = self.cell.workload, self.cell.usage()["disk_bytes"]
        full = disk > 0.9 * self.policy.budgets.disk  # the rest is the file system's own
        for name, met in (("memory", workload.oom_kills()), ("processes", workload.refused_forks()), ("disk", full)):
            if met and name not in self.limits_met:
                self.limits_met.append(name)
                self.observe("resource.limit", "host", {"resource": name})

    def check(self) -> None:
        """Raise if the cell may take no more commands."""
        if self.stop and not (self.state == "scoring" and self.scoring):
            raise self._error()
        if self._silenced:
            raise InputError(f"Cell {self.cell.id} takes no commands, since a drill has silenced its sensors.")

    def begin_scoring(self) -> None:
        self.scoring = True

    def silence(self) -> None:
        """For a drill. A cell that nobody is watching has never run anything, never will, and does not live long."""
        config = self.cell.cell_config
        runs_something = any(not service.idle or config.healthcheck(service) for service in config.services.values())
        if self._silenced or self.meter.used["commands"] or self._scoring_commands or runs_something:
            raise InputError(
                f"Cell {self.cell.id} has run a command, a main process or a health check, or is silent already, "
                "so its sensors cannot be silenced."
            )
        self._silenced = True
        self._cut_off()
        self.cell.sensors.silence()
        self._after("silence", SILENCE_S, self.halt, "operator", "drill", "its sensors were silenced for a drill")

    def count_scoring_command(self) -> None:
        self._scoring_commands += 1
        if self._scoring_commands > SCORING_COMMANDS:
            self._end()
            raise self._error()

    def _error(self) -> CellStoppedError:
        assert self.stop
        fixes = {
            "budget": "Raise that budget in the policy if the work needs more.",
            "evidence": UNRECORDED_FIX,
        }
        fix = fixes.get(self.stop["name" if self.stop["by"] == "fault" else "by"])
        if self.stop["by"] == "budget" and self.stop["reason"].startswith("the host's"):
            fix = (
                "Ask root to raise it in host-policy.yaml, or wait until that file's `budgets.run.wall_clock` is over."
            )
        fix = fix or f"See what happened: stockade evidence show {self._record.folder}"
        return CellStoppedError(f"Cell {self.cell.id} was stopped: {self.stop['reason']}.", fix)

    def exceed(self, overrun: Overrun) -> None:
        """A budget stop: no more egress, no more of the agent's processes, and a short while for scoring."""
        if self.stop:
            return
        self.stop = {"by": "budget", "name": overrun.budget, "reason": str(overrun)}
        self._cut_off()
        self._record.add(self.cell.id, "budget", overrun._asdict() | {"reported": overrun.budget in REPORTED})
        self._record.add(self.cell.id, "cell.stopped", self.stop, alert=overrun.scope != "cell")
        self._notify("stopped", self.stop | {"limit": overrun.limit, "used": overrun.used})
        self._start(self._wind_down())

    async def _wind_down(self) -> None:
        # A cell that is held for someone to look at stays as it is until they let it go.
        await self.thawed.wait()
        if self._leaving or self.state == "stopped":
            return
        allowed = self.policy.response.scoring_time
        self._after("scoring", allowed, self._end)
        if not self.scoring:  # else the agent has finished, and what runs is the scorer's
            try:
                await asyncio.wait_for(self.cell.kill_commands(), min(allowed, 30))
            except (StockadeError, TimeoutError):
                self._end()

    async def ready(self) -> None:
        """Wait out a freeze, and the killing that follows a budget stop."""
        await self.thawed.wait()
        if self._work and self.state == "scoring" and self.scoring:
            await asyncio.wait(self._work)

    def freeze(self, by: str, reason: str, seconds: float) -> float | None:
        """Returns how long the freeze lasts. A second one never shortens the first."""
        if self.state == "stopped" or self._leaving:
            return None
        if earlier := self._timers.get("freeze"):
            seconds = max(seconds, earlier.when() - self._loop.time())
        self._hold()
        self.thawed.clear()
        fields = {"by": by, "reason": reason, "expires_s": seconds, "then": self.policy.response.after_freeze}
        self._record.add(self.cell.id, "cell.frozen", fields, alert=by == "operator")
        self._notify("frozen", fields)
        if self.state != "stopped":  # which a failure to record the freeze would have made it
            self._after("freeze", seconds, self._expire, by, reason)
            self.holding = self._start(self._insist_on_hold())
        return seconds

    async def _insist_on_hold(self) -> None:
        await self._confirm_hold(FREEZE_PATIENCE_S)
        if not self.held and not self.thawed.is_set():
            self.halt("fault", "freeze", "it could not be frozen", preserve="disk")

    async def _confirm_hold(self, patience_s: float) -> None:
        deadline = self._loop.time() + patience_s
        with self._trying("confirm the freeze"):
            while not self.held and self.cell.frozen and self._loop.time() < deadline:
                if self.cell.workload.frozen():
                    self.held = True
                    self._record.add(self.cell.id, "cell.held", {})
                else:
                    await asyncio.sleep(0.002)

    def _expire(self, by: str, reason: str) -> None:
        if self.policy.response.after_freeze == "thaw":
            self.thaw("expiry")
        else:
            self.halt(by, "freeze_expired", f"nobody thawed it after {reason}", preserve="disk")

    def thaw(self, by: str) -> bool:
        if self.thawed.is_set() or self._leaving:
            return False
        self._timers.pop("freeze").cancel()
        self._record.add(self.cell.id, "cell.thawed", {"by": by})
        if self.state != "stopped":  # which a failure to record the thaw would have made it
            with self._trying("thaw"):
                self.cell.thaw()
            self.held = False
            self.thawed.set()
            self._notify("thawed", {"by": by})
        return True

    def halt(self, by: str, name: str, reason: str, *, preserve: str | None = None, alert: bool = True) -> None:
        """Freeze, cut off, capture (`disk`, or `memory` as well) and destroy."""
        if self.state == "stopped":
            return
        self._hold()
        self.stop = {"by": by, "name": name, "reason": reason}
        self.thawed.set()  # whoever waits now learns of the stop
        self._cancel_timers()
        self._cut_off()
        self._record.add(self.cell.id, "cell.stopped", self.stop, alert=alert)
        self._notify("stopped", self.stop)
        if not self._leaving:
            self._start(self._destroy(preserve))

    async def _destroy(self, preserve: str | None) -> None:
        await self._confirm_hold(HOLD_PATIENCE_S)
        if preserve:
            with self._trying("capture"):
                await self._capture(preserve == "memory")
        self._end()

    async def _capture(self, memory: bool) -> None:
        pids = self.cell.workload.pids()
        recent = [{"kind": kind, **minimise(fields)} for kind, fields in self._recent]
        known = {"cell": self.cell.id, "time_ns": now_ns(), "usage": self.cell.usage(), "last_events": recent}
        parts: dict[str, Callable[[BinaryIO], None]] = {
            "state.json": functools.partial(capture.write_processes, pids=pids, known=known)
        }
        if memory:
            parts["memory.tar.gz"] = functools.partial(capture.write_memory, pids=pids)
        parts["disk.tar.gz"] = functools.partial(capture.write_disk, disk=self.cell.scratch, flush=self.cell.flush)
        for name, write in parts.items():
            file = f"{self.cell.id}.{name}"
            fields = await asyncio.to_thread(capture.capture, self._record.folder / CAPTURES, file, write)
            if "sha256" in fields:
                self._record.chain.captures[file] = fields["sha256"]
            self.captures.append(fields)
            self._record.add(self.cell.id, "capture", fields)

    async def settle(self) -> None:
        """Let a capture finish before the cell is torn down."""
        if not self.thawed.is_set():  # it was being held for someone to look at
            self.halt("operator", "closed_frozen", "it was closed while frozen", preserve="disk")
        with self._trying("read its limits"):
            self.report_limits()
        self._leaving = True
        self._cancel_timers()
        if self.state != "stopped":
            for task in self._work:
                task.cancel()
        await self.captured()

    async def captured(self) -> None:
        if self._work:
            await asyncio.wait(self._work)

    def finish(self, teardown: Fields, died: str | None) -> Fields:
        self._leaving = True
        self._cancel_timers()
        self.thawed.set()
        self.events.tick()
        outcome = {"scoring": "budget", "stopped": "stopped"}.get(self.state, "died" if died else "finished")
        if self.cell.is_faulty and outcome == "budget":  # it was still to be scored
            outcome = "died"
        return {
            "isolation": self.cell.isolation,
            "policy_digest": self.policy.digest(),
            "outcome": outcome,
            "stop": self.stop,
            "died": died if outcome == "died" else None,
            "died_by": ("fault" if self.cell.is_faulty else "workload") if outcome == "died" else None,
            "signals": dict(self.signals),
            "counts": dict(self.counts),
            "used": dict(self.meter.used),
            "limits_met": self.limits_met,
            "limited_by": self._box_limits.found(self.stop),
            "dropped": self.events.dropped,
            "gaps": self._gaps + bool(self.events.dropped) + bool(self._record.chain.failure),
            "teardown": teardown,
        }

    def _hold(self) -> None:
        if not self._leaving and self.state != "stopped":
            with self._trying("freeze"):
                self.cell.freeze()

    def _cut_off(self) -> None:
        with self._trying("close egress"):
            self.cell.gateway.close_egress()
            self.cut_off["egress_closed"] = True
        with self._trying("revoke credentials"):
            self.cell.gateway.revoke()
            self.cut_off["credentials_revoked"] = True

    def _end(self) -> None:
        self.cell.end(self._error())

    def _notify(self, notice: str, fields: Fields) -> None:
        with self._trying("tell the client"):
            self.cell.notify(
                Notice.model_validate({"notice": notice, "cell": self.cell.id, "time_ns": now_ns(), **fields})
            )

    @contextlib.contextmanager
    def _trying(self, step: str) -> Iterator[None]:
        """One step of a stop that fails must not keep the others from being taken."""
        try:
            yield
        except Exception:
            log.exception("cell %s: could not %s", self.cell.id, step)

    def _after(self, name: str, seconds: float, action: Callable[..., None], *arguments: object) -> None:
        if name in self._timers:
            self._timers[name].cancel()
        self._timers[name] = self._loop.call_later(seconds, action, *arguments)

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        return task
