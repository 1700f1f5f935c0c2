"""Keeps things that are slow to make, such as booted microVMs, ready ahead of need. Each is handed out once."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Generic, TypeVar

from stockade.cell.waiting import outlast

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class _Spare(Generic[Key, Item]):
    """One task makes the item, holds it and destroys it, so that it is torn down whoever is cancelled and when."""

    def __init__(self, key: Key, opening: AbstractAsyncContextManager[Item]) -> None:
        self.key = key
        self.made: asyncio.Future[Item] = asyncio.get_running_loop().create_future()
        self._released = asyncio.Event()
        self.task = asyncio.create_task(self._hold(opening))

    async def _hold(self, opening: AbstractAsyncContextManager[Item]) -> None:
        async with opening as item:
            self.made.set_result(item)
            await self._released.wait()

    def release(self) -> None:
        if not self.made.done() and not self._released.is_set():
            self.task.cancel()
        self._released.set()

    async def destroy(self) -> None:
        """Returns only once the item is gone, even to a caller that is cancelled meanwhile."""
        self.release()
        await outlast([self.task])
        self.task.result()


class Pool(Generic[Key, Item]):
    """Holds at most `size` spares. A machine's disks are fixed at boot, so spares follow the keys last asked for."""

    def __init__(
        self, size: int, make: Callable[[Key], AbstractAsyncContextManager[Item]], usable: Callable[[Item], bool]
    ) -> None:
        self._size, self._make, self._usable = size, make, usable
        self._spares: list[_Spare[Key, Item]] = []
        self._leaving: set[asyncio.Task[None]] = set()
        self._lately: deque[Key] = deque(maxlen=size)
        self._closed = False

    @asynccontextmanager
    async def take(self, key: Key) -> AsyncIterator[Item]:
        """A spare for `key`, or else a fresh item. Either is destroyed on leaving."""
        while spare := self._claim(key):
            try:
                either: list[asyncio.Future[Any]] = [spare.made, spare.task]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if spare.made.done() and self._usable(spare.made.result()):
                    try:
                        yield spare.made.result()
                    finally:
                        await spare.destroy()
                    return
            finally:
                self._discard(spare)
        # Also the way on from a spare that failed: the caller should see the failure of a boot of its own.
        async with self._make(key) as item:
            yield item

    def refill(self, key: Key) -> None:
        """Top the pool up with spares for `key`. Call it once the last one taken no longer needs the processors."""
        if self._closed:
            return
        self._lately.append(key)
        for spare in [spare for spare in self._spares if spare.key not in self._lately]:
            self._spares.remove(spare)
            self._discard(spare)
        if self._spares and len(self._spares) == self._size and all(spare.key != key for spare in self._spares):
            self._discard(self._spares.pop(0))
        while len(self._spares) < self._size:
            self._spares.append(_Spare(key, self._make(key)))

    async def close(self) -> None:
        self._closed = True
        while self._spares:
            self._discard(self._spares.pop())
        if self._leaving:
            await asyncio.wait(self._leaving)

    def _claim(self, key: Key) -> _Spare[Key, Item] | None:
        spare = next((spare for spare in self._spares if spare.key == key), None)
        if spare:
            self._spares.remove(spare)
        return spare

    def _discard(self, spare: _Spare[Key, Item]) -> None:
        spare.release()
        self._leaving.add(spare.task)
        spare.task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._leaving.discard(task)
        if not task.cancelled():
            task.exception()  # nobody waited for this spare; what its teardown left behind stays in the ledger
