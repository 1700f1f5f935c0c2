"""A way to a warden. The connection needs nothing of it but a pair of byte streams."""

import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from stockade.client.launcher import connect, start_warden
from stockade.errors import HostError
from stockade.spec.home import Home
from stockade.wire.failures import WardenGoneError


@dataclass(frozen=True)
class Transport:
    """Two descriptors, which may be one socket or the ends of two pipes."""

    incoming: int
    outgoing: int
    close: Callable[[], None]


async def reach(home: Home) -> Transport:
    connected = await _dial(home)
    return Transport(connected.fileno(), connected.fileno(), connected.close)


async def _dial(home: Home) -> socket.socket:
    if sys.platform != "linux":
        raise HostError("Cells need a Linux host.", "`report`, `audit` and `select` work here; run the rest on Linux.")
    try:
        return connect(home)
    except PermissionError:
        fix = "Join the group that `stockade serve --group` names, then log in again; or use sudo."
        raise HostError(f"You may not use the warden at {home.socket}.", fix) from None
    except OSError:
        if os.geteuid() != 0:
            fix = "Run `sudo stockade serve --group GROUP` with a group of yours, or use sudo."
            raise HostError(f"No warden is listening at {home.socket}.", fix) from None
    await anyio.to_thread.run_sync(start_warden, home)
    try:
        return connect(home)
    except OSError:
        raise WardenGoneError from None
