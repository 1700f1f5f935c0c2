"""Listens on the home's socket, greets each client, and leaves when it is told to or has nothing to do."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from stockade.cell.waiting import cancel_and_wait
from stockade.engine.framing import Kind, ProtocolError, encode, pack, unpack
from stockade.errors import HostError
from stockade.warden.principal import Principal
from stockade.warden.session import Session, handlers, read_frame
from stockade.warden.warden import Warden
from stockade.wire.failures import Failure
from stockade.wire.version import Hello, mismatch

_GREETING_TIMEOUT_S = 60

log = logging.getLogger(__name__)


class Server:
    """With `idle_s` it leaves after that long without a client, or when it is unused and newer code wants its place."""

    def __init__(self, warden: Warden, idle_s: float | None, was_upgraded: Callable[[], bool]) -> None:
        self._warden, self._idle_s, self._was_upgraded = warden, idle_s, was_upgraded
        self._sessions: set[asyncio.Task[None]] = set()
        self._last_used = time.monotonic()
        self._leaving = asyncio.Event()
        handlers()  # so that no client waits for the imports

    async def run(self, group_id: int | None, also_at: Path | None = None) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._leaving.set)
        paths = [*filter(None, [also_at]), self._warden.home.socket]
        servers = {path: await self._listen(path, group_id) for path in paths}
        while not self._leaving.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._leaving.wait(), 1)
            if self._idle_s and not self._sessions and time.monotonic() - self._last_used > self._idle_s:
                self._leaving.set()
        for path, server in servers.items():
            path.unlink(missing_ok=True)
            server.close()
        await cancel_and_wait(*self._sessions)

    async def _listen(self, path: Path, group_id: int | None) -> asyncio.Server:
        if path.is_socket() or path == self._warden.home.socket:
            path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(str(path))
        except OSError as error:
            raise HostError(f"Cannot listen at {path}: {error.strerror or error}.") from None
        os.chown(path, 0, group_id or 0)
        path.chmod(0o600 if group_id is None else 0o660)
        server = await asyncio.start_unix_server(self._accept, sock=listener, backlog=4096, limit=1 << 20)
        log.info("listening on %s", path)
        return server

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self.serve(Principal.of_peer(writer.get_extra_info("socket")), reader, writer)

    async def serve(self, caller: Principal, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, ProtocolError, ValidationError):
            async with asyncio.timeout(_GREETING_TIMEOUT_S):
                theirs = Hello.model_validate(unpack((await read_frame(reader))[2]))
            ours, caller = Hello.ours(theirs.lease_s), replace(caller, is_remote=bool(theirs.lease_s))
            # A client on another machine would only start this same release again.
            is_other = theirs != ours and not caller.is_remote
            if self._idle_s and not self._sessions and (is_other or self._was_upgraded()):
                self._leaving.set()
            if self._leaving.is_set():
                return
            if refusal := mismatch(theirs, ours):
                writer.write(encode(Kind.ERROR, 0, pack(Failure.of(refusal).as_json())))
                return
            writer.write(encode(Kind.NOTE, 0, pack(ours.as_json())))
            serving = Session(self._warden, caller, reader, writer).serve(theirs.lease_s)
            self._sessions.add(session := asyncio.create_task(serving))
            try:
                await asyncio.wait([session])
            finally:
                self._sessions.discard(session)
                self._last_used = time.monotonic()
            if not session.cancelled():
                session.result()
