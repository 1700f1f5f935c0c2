"""A fresh, sealed cell on a kept disk."""

import contextlib
from collections.abc import AsyncIterator

from stockade.api.run import run_under
from stockade.cli._output import complain
from stockade.client.warden import ask
from stockade.errors import HostError
from stockade.wire.kept import FindKept

# The policy comes from the host, and other keys could name files and variables for this process to send there.
_TAKEN = ("isolation", "allow_emulation", "microvm", "compose", "budgets", "keep")


@contextlib.asynccontextmanager
async def live_or_reopened(cell: str) -> AsyncIterator[str]:
    """The id of the cell to work in: a new one if this has left a disk, or else its own."""
    found = await ask(FindKept(cell=cell))
    if not found.row:
        yield cell
        return
    complain(
        f"Cell {cell} has ended, so its kept disk opens in a fresh cell with no egress. No service's main process "
        "runs, and what you change is thrown away."
    )
    if not found.whole:
        complain("Its guest died before the disk was written out, so recent files may be missing or damaged.")
    policy = {key: value for key, value in (found.policy or {}).items() if key in _TAKEN}
    async with run_under(policy, conditions={"opens_kept": {"cell": cell, "run": found.row.run}}) as run:
        reopened = await run._reopen(cell, found.row.services)
        try:
            yield reopened.id
        finally:
            summary = await reopened._close()
    if not summary["teardown"]["verified"]:
        raise HostError(f"The destruction of cell {reopened.id} is not verified.", "Run `stockade gc`.")
