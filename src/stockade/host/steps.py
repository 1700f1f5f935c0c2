"""Runs the long steps of a set-up, and shows that they are alive."""

import contextlib
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any

import anyio

from stockade.errors import HostError
from stockade.inputs.images.tools import say
from stockade.tools.roots import complaint_of

_REMINDER_S = 30


@contextlib.asynccontextmanager
async def step(label: str) -> AsyncIterator[None]:
    began = time.monotonic()

    async def remind() -> None:
        while True:
            await anyio.sleep(_REMINDER_S)
            say(f"{label}: {time.monotonic() - began:.0f} s so far")

    say(f"{label} ...")
    with first_error():
        async with anyio.create_task_group() as group:
            group.start_soon(remind)
            yield
            group.cancel_scope.cancel()
    say(f"{label}: done in {time.monotonic() - began:.0f} s")


async def together(*jobs: Callable[[], Coroutine[Any, Any, None]]) -> None:
    with first_error():
        async with anyio.create_task_group() as group:
            for job in jobs:
                group.start_soon(job)


async def run(argv: Sequence[str], what: str, fix: str) -> str:
    """What the command printed. `what` begins the message if it fails."""
    done = await anyio.run_process(argv, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace")
        raise HostError(f"{what}:\n{complaint_of(said)}", fix)
    return done.stdout.decode(errors="replace")


@contextlib.contextmanager
def first_error() -> Iterator[None]:
    """A task group wraps its errors, and a user should see the one that ended it."""
    try:
        yield
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
