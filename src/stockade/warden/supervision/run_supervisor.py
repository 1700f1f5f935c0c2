"""Supervises one run. Everything observed of its cells passes through here."""

import asyncio
import contextlib
import itertools
import logging
import platform
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Self, get_args
from urllib.parse import urlsplit

import stockade
from stockade.errors import CellStoppedError, HostError
from stockade.evidence.events import KINDS, RINGS, Fields
from stockade.evidence.minimise import MASK, ROOMY, minimise
from stockade.spec.cell.needs import cells_at_once
from stockade.spec.home import Home
from stockade.spec.policy.host_policy import refuse_roots_keys
from stockade.spec.policy.policy import Policy
from stockade.spec.versions import VERSION
from stockade.warden.supervision.alert_sender import resume
from stockade.warden.supervision.allowance import Allowance
from stockade.warden.supervision.cell_supervisor import CellSupervisor
from stockade.warden.supervision.exposure import exposure
from stockade.warden.supervision.meters import Meter, Overrun
from stockade.warden.supervision.record import UNRECORDED_FIX, Record
from stockade.warden.supervision.rules import RunRules
from stockade.wire.spread import MAX_NEWS, SPREAD_KEY, First, Shared, ShareRun, Total

if TYPE_CHECKING:
    from stockade.cell.cell import Cell

TICK_S = 0.5

log = logging.getLogger(__name__)


class RunSupervisor:
    def __init__(
        self, home: Home, run_id: str, policy: Policy, conditions: Fields, uid: int, allowance: Allowance | None = None
    ) -> None:
        """A build has no `allowance`, since the host's `build.budgets` bind it and `budgets.run` does not."""
        self.run_id, self.policy, self.conditions, self.uid = run_id, policy, conditions, uid
        self.supervisors: dict[str, CellSupervisor] = {}
        self._home = home
        self.spread = str(conditions.get(SPREAD_KEY) or "") or None  # the id that its parts on other nodes share
        self._rules = RunRules(policy.forbidden, bool(self.spread))
        self._meter = Meter(policy.budgets.run, "run")
        self._allowance = allowance or Allowance()
        self._refusal: Exception | None = None  # why no more cells may start
        self._cells = 0
        self._slots = cells_at_once(policy)
        self._free = asyncio.Semaphore(self._slots)

    async def __aenter__(self) -> Self:
        if self.uid != 0:
            refuse_roots_keys(self.policy, self._home)
        resume(self._home)
        drill = self.uid == 0 and bool(self.conditions.get("drill"))  # or any user could have real alerts ignored
        self.record = Record(self._home, self.run_id, self.policy.response, self.uid, drill, self._unrecorded)
        stated = self.policy.model_dump(mode="json")
        if webhook := self.policy.response.webhook:  # its path is often its password
            stated["response"]["webhook"] = f"{urlsplit(webhook).scheme}://{urlsplit(webhook).netloc}/{MASK}"
        versions = {"stockade": stockade.__version__, "kernel": platform.release(), "python": platform.python_version()}
        fields = {"run": self.run_id, "uid": self.uid, "host": platform.node(), "versions": versions}
        fields |= {"policy_digest": self.policy.digest(), "policy": minimise(stated, **ROOMY)}
        self.record.add(None, "run.start", fields | {"conditions": minimise(self.conditions, **ROOMY)})
        wall_clock = self.policy.budgets.run.wall_clock
        overrun = self._meter.overrun("wall_clock", wall_clock)
        self._deadline = asyncio.get_running_loop().call_later(wall_clock, self._exceed_run, overrun)
        self._ticking = asyncio.create_task(self._tick())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._ticking.cancel()
        self._deadline.cancel()
        self._allowance.save()
        try:
            await self.record.alerts_sent()
        finally:
            fields = {"cells": self._cells, "used": dict(self._meter.used), "failure": self.record.chain.failure}
            self.record.add(None, "run.end", fields)
            await self.record.close()

    @contextlib.asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        """Held for a cell's life. A cell beyond the run's limit, or its user's, waits its turn."""

        def queued() -> None:
            if not self._refusal:
                self.record.add(None, "cell.queued", {"limit": self._slots})

        if self._free.locked():
            queued()
        async with self._free, self._allowance.room_for(self.policy.budgets, queued):
            self._heed_allowance()
            if self._refusal:
                # The error may end the whole evaluation, so it waits for the cells that are still being scored.
                if scoring := [
                    supervisor.summary for supervisor in self.supervisors.values() if supervisor.state == "scoring"
                ]:
                    await asyncio.wait(scoring)
                raise self._refusal
            yield

    def attach(self, cell: "Cell") -> None:
        if self._refusal:
            raise self._refusal
        self._cells += 1
        for value, path in cell.sensors.canary_values.items():
            self._rules.canaries[value] = (cell.id, path)
            if self.spread:
                self._rules.news.appendleft(First(kind="canary", value=value, cell=cell.id, detail=path[:300]))
            cell.gateway.look_for(value, path)
        self.supervisors[cell.id] = CellSupervisor(cell, self.policy, self.record, self._rules)
        fields = cell.labels.model_dump() | {"isolation": cell.isolation, "facts": cell.facts}
        self.record.add(cell.id, "cell.start", minimise(fields, **ROOMY))

    def observe(self, cell: "Cell", kind: str, ring: str, fields: Fields) -> None:
        supervisor = self.supervisors.get(cell.id)
        if supervisor is None:
            return
        if kind not in KINDS or not KINDS[kind].observed or ring not in RINGS:
            supervisor.observe(
                "sensor.dropped", "host", {"sensor": ring, "count": 1, "reason": f"unknown event {kind}"}
            )
            return
        supervisor.observe(kind, ring, fields)
        if kind == "net.budget" and fields.get("budget") in ("bytes_out", "requests"):
            supervisor.exceed(
                supervisor.meter.overrun(fields["budget"], getattr(self.policy.budgets, fields["budget"]))
            )

    async def before_command(self, cell: "Cell", kind: str, fields: Fields) -> None:
        """A command is in the record before it runs, or it does not run. In a frozen cell it waits."""
        supervisor = self.supervisors.get(cell.id)
        if supervisor is None:
            return
        await supervisor.ready()
        supervisor.check()
        if supervisor.stop:
            supervisor.count_scoring_command()
        else:
            now = asyncio.get_running_loop().time()
            self._charge(supervisor, lambda meter: meter.command(now))
            supervisor.check()
        supervisor.observe(kind, "warden", fields)
        supervisor.check()

    def after_command(self, cell: "Cell") -> None:
        """Raise if the cell was stopped meanwhile, so that a command that the stop killed is not taken for a result."""
        if supervisor := self.supervisors.get(cell.id):
            supervisor.events.flush()
            supervisor.check()

    def report(self, supervisor: CellSupervisor, totals: dict[str, int]) -> None:
        """Take the harness's running totals of tokens and tool calls."""
        more = {budget: total - supervisor.meter.used[budget] for budget, total in totals.items()}
        if any(amount > 0 for amount in more.values()):
            supervisor.observe("harness.usage", "harness", dict(totals))
        for budget, amount in more.items():
            self._spend(supervisor, budget, amount)

    def share(self, told: ShareRun) -> Shared:
        rules, meter = self._rules, self._meter
        for first in told.news:
            if first.kind == "canary":
                rules.canaries.setdefault(first.value, (first.cell, first.detail))
                continue
            for supervisor in list(self.supervisors.values()) if first.value in rules.destinations else ():
                supervisor.learn(first)
            rules.note_first(first.value, first.cell, first.detail)
        for budget, amount in told.used.items():
            meter.elsewhere[budget] = amount
            if budget != "commands_per_minute" and (overrun := meter.add(budget, 0)):
                self._exceed_run(overrun)
        if told.age_s > self.policy.budgets.run.wall_clock:
            self._exceed_run(meter.overrun("wall_clock", self.policy.budgets.run.wall_clock))
        used = {budget: meter.used[budget] for budget in get_args(Total)}
        used["commands_per_minute"] = meter.last_minute(asyncio.get_running_loop().time())
        return Shared(used=used, news=[rules.news.popleft() for _ in range(min(MAX_NEWS, len(rules.news)))])

    async def settle(self, cell: "Cell") -> None:
        """Call before tearing a cell down, so that a capture that is under way can finish."""
        if supervisor := self.supervisors.get(cell.id):
            await supervisor.settle()

    def detach(self, cell: "Cell", teardown: Fields, died: str | None = None) -> Fields:
        """What goes into the sample's log. `died` is the cause, if the cell failed by itself."""
        supervisor = self.supervisors.pop(cell.id)
        self._read_gateway(supervisor)
        summary = {"run": self.run_id, "cell": cell.id, **supervisor.finish(teardown, died)}
        self.record.add(cell.id, "cell.end", minimise(summary | {"exposure": self.exposure(supervisor)}, **ROOMY))
        summary |= {"version": VERSION, "evidence": str(self.record.folder), "head": self.record.head}
        supervisor.summary.set_result(summary)
        return summary

    def check_teardown(self, allocation: str, verdict: Fields) -> None:
        """For a spare microVM and a cell that never started too, which have no `cell.end`."""
        if not verdict["verified"]:
            cell = allocation if allocation in self.supervisors else None
            self.record.add(cell, "teardown.failed", minimise({"allocation": allocation} | verdict), alert=True)

    def exposure(self, supervisor: CellSupervisor, *, withheld: bool = False) -> Fields:
        """With `withheld`, it names the run's owner and nothing from the run's policy."""
        done = {"cut_off": supervisor.cut_off, "captures": supervisor.captures}
        if withheld:
            return done | exposure(Policy(), (), self.uid) | {"reached": {}}
        allowed = self.policy.egress.entries(supervisor.cell.cell_config.spec.allow_domains)
        return done | exposure(self.policy, allowed, self.uid) | {"reached": dict(supervisor.reached)}

    def operator(self, action: str, uid: int, pid: int, reason: str | None, cell: str | None = None) -> None:
        self.record.add(cell, "operator", minimise({"action": action, "uid": uid, "pid": pid, "reason": reason}))

    def refuse_cells(self, reason: str) -> None:
        self._refusal = self._refusal or CellStoppedError(f"Run {self.run_id} was stopped: {reason}.")

    def _spend(self, supervisor: CellSupervisor, budget: str, amount: int) -> None:
        if amount > 0:
            self._charge(supervisor, lambda meter: meter.add(budget, amount))

    def _charge(self, supervisor: CellSupervisor, charge: Callable[[Meter], Overrun | None]) -> None:
        of_cell, of_run, of_user = map(charge, (supervisor.meter, self._meter, self._allowance.meter))
        if of_cell and supervisor.cell.id in self.supervisors:
            supervisor.exceed(of_cell)
        if overrun := of_run or of_user:
            self._exceed_run(overrun)

    def _heed_allowance(self) -> None:
        if overrun := self._allowance.overrun():
            self._exceed_run(overrun)

    def _exceed_run(self, overrun: Overrun) -> None:
        self.refuse_cells(str(overrun))
        for supervisor in list(self.supervisors.values()):
            supervisor.exceed(overrun)

    def _unrecorded(self, cause: str) -> None:
        reason = f"its evidence cannot be kept ({cause})"
        log.error("run %s: %s", self.run_id, reason)
        self._refusal = HostError(f"Run {self.run_id} was stopped: {reason}.", UNRECORDED_FIX)
        for supervisor in list(self.supervisors.values()):
            supervisor.halt("fault", "evidence", reason)

    def _read_gateway(self, supervisor: CellSupervisor) -> None:
        counters = supervisor.cell.gateway.counters
        for budget in ("bytes_out", "requests"):
            self._spend(supervisor, budget, counters.get(budget, 0) - supervisor.meter.used[budget])

    async def _tick(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(TICK_S)
            self._heed_allowance()
            for supervisor in list(self.supervisors.values()):
                try:
                    supervisor.events.tick()
                    self._read_gateway(supervisor)
                    if tick % 20 == 0:
                        supervisor.report_limits()
                except Exception:
                    log.exception("cell %s: its counters could not be read", supervisor.cell.id)
            await self.record.checkpoint()
