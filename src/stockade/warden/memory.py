"""Queues cells while the host's memory is committed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from stockade.errors import InputError
from stockade.spec.quantities import show_size

_HOST_SHARE = 0.1  # kept for the host itself
_RECHECK_S = 1.0


def host_memory() -> tuple[int, int]:
    """Total and available, in bytes."""
    lines = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return int(lines["MemTotal:"]) << 10, int(lines["MemAvailable:"]) << 10


class Memory:
    def __init__(self, measure: Callable[[], tuple[int, int]] = host_memory) -> None:
        self._measure = measure
        self._turn = asyncio.Lock()  # first come, first served, so that small cells cannot starve a large one
        self._released = asyncio.Event()
        self.reserved = 0
        self.waiting = 0

    @contextlib.asynccontextmanager
    async def reserve(self, size: int, on_queued: Callable[[], object]) -> AsyncIterator[None]:
        total, _ = self._measure()
        if size > total:
            raise InputError(
                f"The cell needs {show_size(size)} of memory, and this host has {show_size(total)}.",
                "Lower `budgets.memory` in the policy.",
            )
        if self._turn.locked() or not self._fits(size):
            on_queued()
        self.waiting += 1
        try:
            async with self._turn:
                while not self._fits(size):
                    self._released.clear()
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._released.wait(), _RECHECK_S)
        finally:
            self.waiting -= 1
        self.reserved += size
        try:
            yield
        finally:
            self.reserved -= size
            self._released.set()

    def _fits(self, size: int) -> bool:
        total, available = self._measure()
        return not self.reserved or size <= min(total - self.reserved, available) - total * _HOST_SHARE
