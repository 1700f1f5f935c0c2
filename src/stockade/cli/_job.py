"""`python -m stockade.cli._job NAME`: what the warden runs on its own host for a client on another."""

import asyncio
import contextlib
import importlib
import sys
from collections.abc import Awaitable, Callable

from stockade.client.jobs import Asker
from stockade.errors import StockadeError

# Each lies beside the function that asks for it. Only the one that is wanted gets imported.
_JOBS = {
    "assure": "stockade.assure.suite:serve_probes",
    "doctor": "stockade.host.doctor:serve_doctor",
    "drill": "stockade.host.drill:serve_drill",
    "flag": "stockade.assure.host_flag:serve_flag",
    "image": "stockade.inputs.images.default:serve_image",
    "program": "stockade.assure.probe_runner:serve_program",
}


async def _main(name: str) -> None:
    module, _, function = _JOBS[name].partition(":")
    serve: Callable[[Asker], Awaitable[None]] = getattr(importlib.import_module(module), function)
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task

    def stop() -> None:
        with contextlib.suppress(RuntimeError):  # it has ended already
            loop.call_soon_threadsafe(task.cancel)

    asker = Asker(stop)
    try:
        await serve(asker)
    except StockadeError as error:
        asker.fail(error)


if __name__ == "__main__":
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_main(sys.argv[1]))
