"""Waiting that cancellation does not cut short, for work that must not be left half done."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_cancelled: "weakref.WeakSet[asyncio.Task[Any]]" = weakref.WeakSet()


async def in_thread(function: Callable[[], T]) -> T:
    """A cancelled caller waits for the thread too, so nothing that the thread uses is closed underneath it."""
    work = asyncio.get_running_loop().run_in_executor(None, function)
    await outlast([work])
    return work.result()


def closed_with(stack: contextlib.AsyncExitStack, descriptor: int) -> int:
    """Call this in the thread that opened the descriptor: a cancelled caller never sees the thread's result."""
    stack.callback(os.close, descriptor)
    return descriptor


def cancel_once(task: "asyncio.Task[Any]") -> None:
    """Whoever else asks, since a second time would interrupt its clearing up."""
    if task not in _cancelled:
        _cancelled.add(task)
        task.cancel()


async def cancel_and_wait(*tasks: "asyncio.Task[Any]") -> None:
    for task in tasks:
        cancel_once(task)
    await outlast(list(tasks))


async def outlast(work: "list[asyncio.Future[Any]]") -> None:
    """Waits for all of it, and only then passes on a cancellation that came meanwhile."""
    cancelled = None
    while not all(each.done() for each in work):
        try:
            await asyncio.wait(work)
        except asyncio.CancelledError as error:
            cancelled = error
    for each in work:
        if not each.cancelled():
            each.exception()  # or asyncio would log it as never retrieved
    if cancelled:
        raise cancelled
