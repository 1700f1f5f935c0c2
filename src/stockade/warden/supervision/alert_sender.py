"""Carries a run's records off the host, at least once each and in order.

The evidence file is the queue. The outbox holds only how far each destination has got, so nothing waits in memory,
and the next warden goes on where this one left off.
"""

import contextlib
import json
import logging
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stockade.errors import InputError
from stockade.evidence.folder import EVENTS, SEAL
from stockade.evidence.seal import replace_file
from stockade.spec.home import Home
from stockade.spec.versions import check_version
from stockade.warden.supervision.transports import is_alert, send_syslog, send_webhook

BATCH_BYTES = 1 << 20
FIRST_RETRY_S, LAST_RETRY_S = 0.25, 30.0

log = logging.getLogger(__name__)
_working: dict[Path, "AlertSender"] = {}


class AlertSender:
    """A thread for one run and one destination: `syslog` or `webhook`."""

    def __init__(self, home: Home, slip: dict[str, Any], on_alert: Callable[[int], None] | None = None) -> None:
        self.run, self.channel = str(slip["run"]), str(slip["channel"])
        self._slip, self._on_alert = slip, on_alert
        self._folder = home.evidence / self.run
        self._path = home.path / "outbox" / f"{self.run}.{self.channel}.json"
        self._wake, self._tried = threading.Event(), threading.Event()
        self._run_over = on_alert is None
        self.unwritten: deque[bytes] = deque(maxlen=1000)  # alerts that the disk would not take
        self.done = False
        self.error: str | None = None

    @classmethod
    def begin(
        cls, home: Home, run: str, channel: str, url: str, drill: bool, on_alert: Callable[[int], None]
    ) -> "AlertSender":
        sender = cls(home, {"v": 1, "run": run, "channel": channel, "url": url, "drill": drill, "offset": 0}, on_alert)
        sender._path.parent.mkdir(mode=0o700, exist_ok=True)
        sender._save()
        sender._start()
        return sender

    def _start(self) -> None:
        _working[self._path] = self
        threading.Thread(target=self._work, name=f"alert sender {self._path.stem}", daemon=True).start()

    def wake(self) -> None:
        if not self.error:  # else each new event would cut the pause between retries short
            self._wake.set()

    def finish(self, patience_s: float) -> None:
        """Say that the run is over, and wait for one more try. The thread goes on trying afterwards."""
        self._tried.clear()
        self._run_over = True
        self._wake.set()
        if not self.done:
            self._tried.wait(patience_s)

    def _save(self) -> None:
        replace_file(self._path, json.dumps(self._slip).encode(), 0o600)

    def _work(self) -> None:
        pause = FIRST_RETRY_S
        while not self.done:
            self._wake.clear()
            last = self._run_over
            try:
                self._deliver(last)
            except (OSError, ValueError) as error:
                if not self.error:
                    log.warning("run %s: the %s failed, and will be tried again: %s", self.run, self.channel, error)
                self.error, pause = str(error), min(pause * 2, LAST_RETRY_S)
            else:
                self.error, pause, self.done = None, FIRST_RETRY_S, last
            if self.done:
                with contextlib.suppress(OSError):
                    self._path.unlink()
                del _working[self._path]
            if last:
                self._tried.set()
            if not self.done:
                self._wake.wait(pause if self.error else None)

    def _deliver(self, last: bool) -> None:
        # A folder that is gone has nothing more to give, and the alert that says so is among the unwritten.
        with contextlib.suppress(FileNotFoundError), (self._folder / EVENTS).open("rb") as file:
            file.seek(self._slip["offset"])
            while lines := [line for line in file.readlines(BATCH_BYTES) if line.endswith(b"\n")]:
                self._send(lines)
                file.seek(self._slip["offset"])
        while self.unwritten:
            if self.channel == "syslog":
                send_syslog(self._slip["url"], self.run, [self.unwritten[0]])
            else:
                send_webhook(self._slip["url"], self.run, self.unwritten[0], drill=self._slip["drill"])
            self.unwritten.popleft()
        if last and self.channel == "syslog":
            with contextlib.suppress(FileNotFoundError):
                seal = json.dumps(json.loads((self._folder / SEAL).read_bytes())).encode()
                send_syslog(self._slip["url"], self.run, [seal])

    def _send(self, lines: list[bytes]) -> None:
        if self.channel == "syslog":
            send_syslog(self._slip["url"], self.run, lines)
            self._advance(sum(map(len, lines)))
            return
        for line in lines:
            if is_alert(line):
                seq = send_webhook(self._slip["url"], self.run, line, drill=self._slip["drill"])
                if self._on_alert and not self._run_over:
                    self._on_alert(seq)
                self._advance(len(line))
            else:
                self._slip["offset"] += len(line)

    def _advance(self, size: int) -> None:
        self._slip["offset"] += size
        with contextlib.suppress(OSError):  # on a full disk, the cost is a repeat after a restart
            self._save()


def resume(home: Home) -> list[AlertSender]:
    """Take up what an earlier warden left undelivered. Returns every alert sender whose run is over."""
    for path in (home.path / "outbox").glob("*.json"):
        if path not in _working:
            try:
                check_version(slip := json.loads(path.read_bytes()), path, "v")
                AlertSender(home, slip)._start()
            except FileNotFoundError:
                pass  # delivered since the folder was listed
            except (OSError, ValueError, KeyError, TypeError, InputError) as error:
                log.error("%s cannot be read: %s", path, error)
    return [sender for sender in list(_working.values()) if sender._run_over]
