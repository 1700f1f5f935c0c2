"""The far end of a link: joins this process's standard streams to this host's warden, which knows it by its account."""

import contextlib
import os
import select
import socket
import threading

from stockade.client.launcher import dial
from stockade.engine.framing import CHUNK_BYTES, Kind, encode, pack
from stockade.errors import HostError
from stockade.spec.home import Home
from stockade.wire.failures import Failure

_LAST_WORDS_S = 5


def relay(home: Home) -> None:
    """It reads none of the bytes, and nothing that the client says or sets changes what it does."""
    try:
        warden = dial(home)
    except HostError as error:
        _write(encode(Kind.ERROR, 0, pack(Failure.of(error).as_json())))
        return
    outward = threading.Thread(target=_outward, args=(warden,), daemon=True)
    outward.start()
    threading.Thread(target=_inward, args=(warden,), daemon=True).start()
    # Over a cut link both threads wait for ever. The warden hangs up once the lease is silent, and that ends this.
    hanging_up = select.poll()
    hanging_up.register(warden, select.POLLHUP)
    hanging_up.poll()
    outward.join(_LAST_WORDS_S)


def _inward(warden: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, CHUNK_BYTES):
            warden.sendall(data)
    with contextlib.suppress(OSError):
        warden.shutdown(socket.SHUT_RDWR)


def _outward(warden: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := warden.recv(CHUNK_BYTES):
            _write(data)
    with contextlib.suppress(OSError):
        warden.shutdown(socket.SHUT_RDWR)


def _write(data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(1, rest) :]
