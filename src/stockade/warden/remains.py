"""What is kept of a cell once it has ended."""

import asyncio
import logging

from stockade.cell.cell import Cell
from stockade.cell.waiting import in_thread
from stockade.errors import StockadeError
from stockade.spec.home import Home
from stockade.warden.kept_output import KeptOutput

_EXPIRY_INTERVAL_S = 60

log = logging.getLogger(__name__)


class Remains:
    def __init__(self, home: Home) -> None:
        self.output = KeptOutput(home)

    async def expire_for_ever(self) -> None:
        while True:
            try:
                await in_thread(self.output.expire)
            except (OSError, StockadeError) as error:
                log.error("what has expired could not be removed: %s", error)
            await asyncio.sleep(_EXPIRY_INTERVAL_S)

    async def set_aside(self, cell: Cell, uid: int) -> None:
        self.output.add(cell.id, uid, cell.output.tails)
