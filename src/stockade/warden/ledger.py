"""The on-disk list of allocations. Each is written down before it exists, and struck out once seen to be gone."""

import asyncio
import contextlib
import fcntl
import hashlib
import json
import logging
import random
import secrets
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from stockade.cell import teardown
from stockade.cell.allocation import IDS_PER_ALLOCATION, Allocation
from stockade.cell.waiting import in_thread
from stockade.engine.cgroups import Cgroup
from stockade.errors import HostError
from stockade.evidence.holds import place_hold
from stockade.spec.home import Home

FORMAT_VERSION = 1
_FIRST_ID, _ID_BLOCKS = 1 << 30, 8000
# One byte of this file is locked for each block of ids in use, so that wardens of different homes never share one.
_ID_LOCKS = Path("/run/stockade-ids.lock")
_IDS_IN_USE = "another cell has its user ids now, so they cannot be searched until that one ends"

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, home: Home) -> None:
        self._home = home
        self.cgroup = Cgroup("/stockade-" + hashlib.sha256(bytes(home.path.resolve())).hexdigest()[:8])
        self._live: set[str] = set()
        self._blocks: dict[str, int] = {}  # by allocation: the live ones, and those not yet seen to be gone
        self._sweeping = asyncio.Lock()
        self._id_locks = _ID_LOCKS.open("ab")
        for directory in (home.ledger, home.cells):
            directory.mkdir(mode=0o700, exist_ok=True)

    @contextlib.asynccontextmanager
    async def allocation(
        self, label: str, on_verdict: Callable[[str, dict[str, Any]], None] | None = None
    ) -> AsyncIterator[Allocation]:
        name = secrets.token_hex(6)
        allocation = self._allocation(name, self._take_any_block(name))
        self._live.add(name)
        try:
            self._make(allocation, label)
            yield allocation
        finally:
            try:
                await in_thread(lambda: self._destroy(allocation))
            finally:
                allocation.teardown = allocation.teardown or teardown.unverified("its teardown did not finish")
                self._live.discard(name)
                self._free_block_if_gone(allocation)
                if on_verdict:
                    on_verdict(name, allocation.teardown)

    async def sweep(self) -> dict[str, dict[str, Any]]:
        """Destroy each allocation with no living owner. Folders and cgroups count too, should an entry be lost."""
        async with self._sweeping:
            names = {path.stem for folder in (self._home.ledger, self._home.cells) for path in folder.iterdir()}
            names |= {path.name for root in self.cgroup.existing() for path in root.iterdir() if path.is_dir()}
            dead = sorted((names | self._blocks.keys()) - self._live)
            return dict(zip(dead, await asyncio.gather(*map(self._sweep_up, dead)), strict=True))

    async def _sweep_up(self, name: str) -> dict[str, Any]:
        doubt = None
        if name not in self._blocks:
            try:
                # A dead warden's locks went with it. Whoever has taken the block since owns its processes.
                if (block := self._recorded_block(name)) is not None and not self._take_block(name, block):
                    doubt = _IDS_IN_USE
            except (ValueError, KeyError, TypeError):
                doubt = f"{self._entry(name)} is damaged or from a newer Stockade, so its user ids were not searched"
        allocation = self._allocation(name, _id_base(self._blocks[name]) if name in self._blocks else 0)
        try:
            return await in_thread(lambda: self._destroy(allocation, doubt))
        finally:
            self._free_block_if_gone(allocation)

    def _allocation(self, name: str, id_base: int) -> Allocation:
        return Allocation(name, self._home, self._home.cells / name, Cgroup(f"{self.cgroup.path}/{name}"), id_base)

    def _entry(self, name: str) -> Path:
        return self._home.ledger / f"{name}.json"

    def _make(self, allocation: Allocation, label: str) -> None:
        entry = {
            "version": FORMAT_VERSION,
            "label": label,
            "cgroup": allocation.cgroup.path,
            "id_base": allocation.id_base,
        }
        try:
            self._entry(allocation.id).write_text(json.dumps(entry))
            allocation.directory.mkdir(mode=0o700)
            Cgroup("/").child(self.cgroup.path.lstrip("/")).child(allocation.id)
        except OSError as error:
            raise HostError(f"Cannot make room for {label}: {error}.", "Run `stockade doctor`.") from None

    def _recorded_block(self, name: str) -> int | None:
        """An entry is written before anything starts, so one that was cut short had no process."""
        try:
            entry = json.loads(self._entry(name).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        block = (int(entry["id_base"]) - _FIRST_ID) // IDS_PER_ALLOCATION
        if entry["version"] != FORMAT_VERSION or not 0 <= block < _ID_BLOCKS:
            raise ValueError(name)
        return block

    def _destroy(self, allocation: Allocation, doubt: str | None = None) -> dict[str, Any]:
        verdict = teardown.destroy(allocation)
        if doubt:
            verdict |= {"verified": False, "failures": [*verdict["failures"], doubt]}
        allocation.teardown = verdict
        if verdict["verified"]:
            self._entry(allocation.id).unlink(missing_ok=True)
        else:
            log.error("alert: allocation %s was not wholly destroyed: %s", allocation.id, verdict)
            with contextlib.suppress(OSError):
                place_hold(self._home, f"the destruction of cell {allocation.id} was not verified")
        return verdict

    def _take_any_block(self, name: str) -> int:
        first = random.randrange(_ID_BLOCKS)
        for step in range(_ID_BLOCKS):
            if self._take_block(name, block := (first + step) % _ID_BLOCKS):
                return _id_base(block)
        raise HostError(f"This host already holds {_ID_BLOCKS} cells.", "Run fewer at once.")

    def _take_block(self, name: str, block: int) -> bool:
        if block in self._blocks.values():  # the kernel would grant a process its own lock again
            return False
        try:
            fcntl.lockf(self._id_locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, block)
        except (BlockingIOError, PermissionError):
            return False
        self._blocks[name] = block
        return True

    def _free_block_if_gone(self, allocation: Allocation) -> None:
        """A survivor would share its user ids with the next cell to get the block."""
        if allocation.teardown and allocation.teardown["verified"] and allocation.id in self._blocks:
            fcntl.lockf(self._id_locks, fcntl.LOCK_UN, 1, self._blocks.pop(allocation.id))


def _id_base(block: int) -> int:
    return _FIRST_ID + block * IDS_PER_ALLOCATION
