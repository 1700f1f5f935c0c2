"""Backs `inspect sandbox cleanup stockade [ID]`."""

import os

from stockade.client.warden import ask
from stockade.spec.hosts import named_address
from stockade.wire.cells import ListCells
from stockade.wire.host import DescribeHost, Sweep
from stockade.wire.orders import Kill


async def clean_up(cell: str | None) -> str:
    """Destroy that cell, or all of the caller's, and whatever dead ones left."""
    uid = (await ask(DescribeHost())).uid if named_address() else os.geteuid()
    names = [cell] if cell else [row.cell for row in (await ask(ListCells())).cells if row.uid == uid]
    killed = (await ask(Kill(names=names, reason="inspect sandbox cleanup"))).cells if names else []
    swept = (await ask(Sweep())).swept
    left = [name for name, teardown in swept.items() if not teardown.verified]
    said = f"Destroyed {len(killed)} live cells, and swept up after {len(swept)} dead ones."
    return f"{said} Not verified: {', '.join(left)}. Run `stockade gc`." if left else said
