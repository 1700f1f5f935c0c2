"""Operations on the warden's host as a whole."""

import logging
import os
import platform

import stockade
from stockade.errors import HostError
from stockade.evidence.holds import clear_hold, place_hold, read_hold
from stockade.evidence.seal import signing_key
from stockade.spec.policy.host_policy import read_host_policy
from stockade.tools.installed import installed_tools
from stockade.warden.call import Call
from stockade.warden.memory import host_memory
from stockade.warden.warden import Warden
from stockade.wire.host import Alive, ClearHost, DescribeHost, Held, HoldHost, HostFacts, Ping, Sweep, Swept, Teardown
from stockade.wire.message import Done
from stockade.wire.version import PROTOCOL

log = logging.getLogger(__name__)


@Ping.handler
async def ping(warden: Warden, call: Call, asked: Ping) -> Alive:
    return Alive(pid=os.getpid(), jobs=len(list(warden.home.cells.iterdir())))


@Sweep.handler
async def gc(warden: Warden, call: Call, asked: Sweep) -> Swept:
    earlier, warden.swept_at_start = warden.swept_at_start, {}
    swept = earlier | await warden.ledger.sweep()
    return Swept(swept={name: Teardown(**verdict) for name, verdict in swept.items()})


@DescribeHost.handler
async def describe(warden: Warden, call: Call, asked: DescribeHost) -> HostFacts:
    home, ceiling, held = warden.home, read_host_policy(warden.home), read_hold(warden.home)
    may_read = ceiling and (call.caller.is_root or home.host_policy.stat().st_mode & 0o004)
    try:
        tools = installed_tools(home).versions()
    except HostError:  # `doctor` says more, and needs this answer first
        tools = {}
    return HostFacts(
        key=signing_key(home).public_key().public_bytes_raw().hex(),
        release=stockade.__version__,
        protocol=PROTOCOL,
        kernel=platform.release(),
        machine=platform.machine(),
        tools=tools,
        ceiling=ceiling.model_dump(mode="json", exclude_unset=True) if ceiling and may_read else None,
        ceiling_digest=ceiling.digest() if ceiling else None,
        uid=call.caller.uid,
        cells=len(warden.cells),
        queued=warden.memory.waiting,
        processors=os.cpu_count() or 1,
        load=os.getloadavg()[0],
        memory_bytes=host_memory()[0],
        reserved_bytes=warden.memory.reserved,
        held=Held(since=held.since, reason=held.reason) if held else None,
    )


@HoldHost.handler
async def hold(warden: Warden, call: Call, asked: HoldHost) -> Done:
    """Anyone who can reach the warden may, as anyone may stop any cell."""
    if place_hold(warden.home, asked.reason):
        log.warning("uid %d took this host out of use: %a", call.caller.uid, asked.reason)
    return Done()


@ClearHost.handler
async def clear(warden: Warden, call: Call, asked: ClearHost) -> Done:
    if held := read_hold(warden.home):
        call.caller.require_root("put a host back in use")
        clear_hold(warden.home)
        log.warning("root put this host back in use, after: %a", held.reason)
    return Done()
