"""One run's evidence folder, and the alert senders that read it."""

import asyncio
import contextlib
import logging
import os
import shutil
import struct
from collections.abc import Callable
from pathlib import Path

from stockade.errors import HostError
from stockade.evidence.chain import Chain
from stockade.evidence.events import KINDS, Fields
from stockade.evidence.seal import signing_key
from stockade.spec.home import Home
from stockade.spec.policy.triggers import Response
from stockade.warden.supervision.alert_sender import AlertSender

UNRECORDED_FIX = "Free some space under STOCKADE_HOME, or make it writable, and run again."
_DELIVERY_PATIENCE_S = 5
OPEN_RECORDS: dict[Path, "Record"] = {}  # by folder, for those who follow one as it grows

log = logging.getLogger(__name__)


class Record:
    def __init__(
        self, home: Home, run: str, response: Response, uid: int, drill: bool, on_failure: Callable[[str], None]
    ) -> None:
        self.folder = home.evidence / run
        self._loop = asyncio.get_running_loop()
        self._senders: list[AlertSender] = []
        self._closed = False
        self._unsent = 0
        self.grown = asyncio.Event()  # wakes those who are waiting, and does not stay set
        # By cell: what writes the events that it holds back, so that a cell's records stay in order.
        self.before_next: dict[str | None, Callable[[], None]] = {}
        try:
            key = signing_key(home)
            with contextlib.suppress(FileExistsError):
                home.evidence.mkdir()
                home.evidence.chmod(0o755)
            self.folder.mkdir(0o700)
            try:
                _let_read(self.folder, uid)
                self.chain = Chain(self.folder, run, key, on_failure)
                for channel, url in (("webhook", response.webhook), ("syslog", response.syslog)):
                    if url:
                        self._senders.append(AlertSender.begin(home, run, channel, url, drill, self._delivered))
            except OSError:
                shutil.rmtree(self.folder, ignore_errors=True)
                raise
        except OSError as error:
            raise HostError(f"Evidence cannot be kept in {home.evidence}: {error.strerror}.", UNRECORDED_FIX) from None
        OPEN_RECORDS[self.folder] = self

    @property
    def head(self) -> Fields:
        events, digest, _ = self.chain.tip
        return {"events": events, "hash": digest}

    def add(
        self,
        cell: str | None,
        kind: str,
        fields: Fields,
        *,
        ring: str = "warden",
        risk: str | None = None,
        alert: bool = False,
    ) -> int | None:
        if self._closed:
            return None
        if flush := self.before_next.get(cell):
            flush()
        fields = {"alert": True, **fields} if alert else fields
        seq, line = self.chain.append(cell, kind, ring, risk or KINDS[kind].risk, fields)
        self._wake_followers()
        if alert:
            self._unsent += 1
            log.warning("alert: %s", line.decode().rstrip())
            for sender in self._senders:
                if seq is None or self.chain.failure:
                    sender.unwritten.append(line)
                sender.wake()
        return seq

    def _delivered(self, seq: int) -> None:
        with contextlib.suppress(RuntimeError):  # the warden is leaving
            self._loop.call_soon_threadsafe(self._note_delivery, seq)

    def _note_delivery(self, seq: int) -> None:
        self._unsent -= 1
        self.add(None, "alert.sent", {"cause": seq})

    async def checkpoint(self) -> None:
        for sender in self._senders:
            sender.wake()
        try:
            await asyncio.to_thread(self.chain.checkpoint)
        except OSError as error:
            self.chain.fail(error)

    async def alerts_sent(self) -> None:
        """Give the last alerts a moment to arrive, so that the record can say that they did."""
        deadline = self._loop.time() + _DELIVERY_PATIENCE_S
        for sender in self._senders:
            while sender.channel == "webhook" and self._unsent > 0 and not sender.error:
                if self._loop.time() > deadline or self.chain.failure:
                    return
                await asyncio.sleep(0.005)

    async def close(self) -> None:
        self._closed = True
        closing = self._loop.run_in_executor(None, self._close)
        closing.add_done_callback(self._strike_out)
        await asyncio.shield(closing)

    def _strike_out(self, _: object) -> None:
        OPEN_RECORDS.pop(self.folder, None)
        self._wake_followers()

    def _wake_followers(self) -> None:
        self.grown.set()
        self.grown.clear()

    def _close(self) -> None:
        try:
            self.chain.close()
        except OSError as error:
            log.error("%s could not be sealed: %s", self.folder, error)
        for sender in self._senders:
            sender.finish(_DELIVERY_PATIENCE_S)


def _let_read(folder: Path, uid: int) -> None:
    """The user whose run it is may read the folder, and only root may change it."""
    if uid == 0:
        return
    owner, user, group, mask, other, nobody = 0x01, 0x02, 0x04, 0x10, 0x20, 0xFFFFFFFF
    entries = [(owner, 7, nobody), (user, 5, uid), (group, 0, nobody), (mask, 5, nobody), (other, 0, nobody)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(folder, "system.posix_acl_access", acl)
    except OSError as error:
        log.warning("only root can read %s, since it takes no access list: %s", folder, error.strerror)
