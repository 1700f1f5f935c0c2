"""Backs `inspect sandbox cleanup stockade [ID]`."""

import os

from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.spec.hosts import named_address
from stockade.spec.text import printable
from stockade.wire.cells import ListCells
from stockade.wire.host import DescribeHost, Sweep
from stockade.wire.kept import RemoveKept
from stockade.wire.orders import Kill


async def clean_up(cell: str | None) -> str:
    """Destroy that cell, or all of the caller's, with their kept disks and whatever dead ones left."""
    uid = (await ask(DescribeHost())).uid if named_address() else os.geteuid()
    names = [cell] if cell else [row.cell for row in (await ask(ListCells())).cells if row.uid == uid]
    order = Kill(names=names, may_be_over=names, is_cleanup=True, reason="the cell was destroyed while in use")
    killed = (await ask(order)).cells if names else []
    removed = (await ask(RemoveKept(cell=cell))).kept
    if cell and not killed and not removed:
        raise InputError(f"You have no live cell or kept disk called {printable(cell)}.", "See `stockade ps`.")
    swept = (await ask(Sweep())).swept
    left = [name for name, teardown in swept.items() if not teardown.verified]
    said = (
        f"Destroyed {len(killed)} live cells and {len(removed)} kept disks, and swept up after {len(swept)} dead ones."
    )
    return f"{said} Not verified: {', '.join(left)}. Run `stockade gc`." if left else said
