"""Operations on the warden's host as a whole."""

import os

from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.host import Alive, Ping, Sweep, Swept, Teardown


@Ping.handler
async def ping(warden: Warden, call: Call, asked: Ping) -> Alive:
    return Alive(pid=os.getpid(), jobs=len(list(warden.home.cells.iterdir())))


@Sweep.handler
async def gc(warden: Warden, call: Call, asked: Sweep) -> Swept:
    earlier, warden.swept_at_start = warden.swept_at_start, {}
    swept = earlier | await warden.ledger.sweep()
    return Swept(swept={name: Teardown(**verdict) for name, verdict in swept.items()})
