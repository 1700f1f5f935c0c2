"""`simulated_wardens.py HOME...` serves each home from this one process, for many_cells.py.

Sessions, leases, runs, shared totals and signed chains are the real warden's. Only the cells are pretended: each is a
few events, and a command in one prints its own arguments.
"""

import asyncio
import secrets
import sys
from pathlib import Path

from stockade.spec.home import Home
from stockade.spec.versions import VERSION
from stockade.warden.server import Server
from stockade.warden.session import handlers
from stockade.warden.warden import Warden
from stockade.wire.cells import CellEnded, CellOpened, CloseCell, Exec, Exited, OpenCell
from stockade.wire.copies import ImportCopy, Wanted
from stockade.wire.images import StoredImage
from stockade.wire.message import Done

FACTS = {"emulated": False, "guest_root": False, "runtimes": {}, "images": {}}
END = {"outcome": "finished", "stop": None, "died": None, "signals": {}, "used": {}, "limits_met": [], "gaps": 0}
END |= {"teardown": {"verified": True, "survivors": [], "failures": []}}
cells = {}  # each one's record, and the event that closes it


@OpenCell.handler
async def open_cell(warden, call, asked):
    run, cell = warden.find_run(asked.run, call.caller), secrets.token_hex(6)
    record, closed = cells[cell] = run.run_supervisor.record, asyncio.Event()
    record.add(cell, "cell.start", asked.labels.model_dump() | {"isolation": run.isolation, "facts": FACTS})
    call.ready(CellOpened(cell=cell, isolation=run.isolation, facts=FACTS))
    await closed.wait()
    record.add(cell, "cell.end", END)
    about = {"version": VERSION, "cell": cell, "isolation": run.isolation, "head": record.head}
    return CellEnded(summary=FACTS | END | about)


@Exec.handler
async def execute(warden, call, asked):
    cells[asked.cell][0].add(asked.cell, "command", {"argv": asked.command})
    await call.send(" ".join(asked.command[1:]).encode())
    return Exited(status=0)


@CloseCell.handler
async def close(warden, call, asked):
    cells.pop(asked.cell)[1].set()
    return Done()


@ImportCopy.handler
async def has_image(warden, call, asked):
    call.ready(Wanted(disks=[]))
    return StoredImage(
        reference=asked.original.reference, digest="", substitutions={}, origin="", created=0, size_bytes=0
    )


async def main(homes):
    handlers().update({each.request.__name__: each for each in (open_cell, execute, close, has_image)})
    await asyncio.gather(*(Server(Warden(Home(Path(home))), None, lambda: False).run(None) for home in homes))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
