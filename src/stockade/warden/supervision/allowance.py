"""What all the runs of one member share, so that opening more runs gives no more than the host's `budgets.run`."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Literal

from stockade.evidence.seal import replace_file
from stockade.spec.document import Frozen
from stockade.spec.policy.budgets import Budgets, RunBudgets
from stockade.spec.records import read_record
from stockade.warden.supervision.meters import Meter, Overrun

log = logging.getLogger(__name__)


class _Kept(Frozen):
    version: Literal[1] = 1
    began: float  # in seconds since 1970
    used: dict[str, int]


class Allowance:
    """Only what the host's policy states binds. Totals start afresh once its `wall_clock` has passed."""

    def __init__(self, file: Path | None = None) -> None:
        """`file` carries the totals from one warden to the next."""
        self._file = file
        kept = (file and read_record(file, _Kept)) or _Kept(began=time.time(), used={})
        self._began = kept.began
        self._meter = Meter(RunBudgets(), "user")
        self._meter.used.update(kept.used)
        self._alive: Counter[str] = Counter()
        self._released = asyncio.Event()
        self.limit_to(RunBudgets())

    def limit_to(self, ceiling: RunBudgets) -> None:
        self._period_s = ceiling.wall_clock
        unstated = dict.fromkeys(RunBudgets.model_fields.keys() - ceiling.model_fields_set, math.inf)
        self._meter.budgets = ceiling.model_copy(update=unstated)

    @property
    def meter(self) -> Meter:
        if time.time() >= self._began + self._period_s:
            self._began = time.time()
            self._meter.used.clear()
        return self._meter

    def overrun(self) -> Overrun | None:
        """A total that has been passed, by whichever run."""
        meter = self.meter
        return next(filter(None, (meter.add(budget, 0) for budget in list(meter.used))), None)

    @contextlib.asynccontextmanager
    async def room_for(self, cell: Budgets, on_queued: Callable[[], object]) -> AsyncIterator[None]:
        """Held for a cell's life. A cell that does not fit beside the member's others waits."""
        needs = Counter(cells=1, processes=cell.processes, disk=cell.disk)

        def must_wait() -> bool:
            totals = (self._alive + needs).items()
            return bool(self._alive) and any(total > getattr(self._meter.budgets, name) for name, total in totals)

        if must_wait():
            on_queued()
        while must_wait():
            self._released.clear()
            await self._released.wait()
        self._alive += needs
        try:
            yield
        finally:
            self._alive -= needs
            self._released.set()

    def save(self) -> None:
        if not self._file:
            return
        try:
            self._file.parent.mkdir(mode=0o700, exist_ok=True)
            kept = _Kept(began=self._began, used=self._meter.used)
            replace_file(self._file, kept.model_dump_json().encode(), 0o600, durable=False)
        except OSError as error:
            log.error("%s could not be written: %s", self._file, error)
