"""A time-out that leaves out the time for which the client kept the work waiting.

An evaluation's event loop can be busy for seconds, and a command must not be killed for that.
"""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator


class Deadline:
    def __init__(self, clock: Callable[[], float], seconds: float) -> None:
        self._clock, self.seconds = clock, seconds
        self._end = clock() + seconds
        self._waits, self._paused_at = 0, 0.0

    def left(self) -> float:
        return self._end - (self._paused_at if self._waits else self._clock())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if not self._waits:
            self._paused_at = self._clock()
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self._end += self._clock() - self._paused_at

    async def paused_for(self, body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        chunks = aiter(body)
        while True:
            with self.paused():
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk
