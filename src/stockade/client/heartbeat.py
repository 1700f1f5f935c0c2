"""Keeps leases on other hosts alive. It is a thread, since a solver that blocks the event loop is no lost client."""

import threading
import time
from collections.abc import Callable

_TICK_S = 0.1
_lock = threading.Lock()
_beats: dict[Callable[[], None], tuple[float, float]] = {}  # each one's interval, and when it is next due
_thread: threading.Thread | None = None


def start(beat: Callable[[], None], interval_s: float) -> None:
    """`beat` is called from another thread, and must not wait."""
    global _thread
    with _lock:
        _beats[beat] = interval_s, time.monotonic() + interval_s
        if not (_thread and _thread.is_alive()):
            _thread = threading.Thread(target=_run, name="stockade-heartbeat", daemon=True)
            _thread.start()


def stop(beat: Callable[[], None]) -> None:
    """Once this returns, `beat` is not running and will not be called again."""
    with _lock:
        _beats.pop(beat, None)


def _run() -> None:
    global _thread
    while True:
        time.sleep(_TICK_S)
        with _lock:
            if not _beats:
                _thread = None
                return
            now = time.monotonic()
            for beat, (interval_s, due) in _beats.items():
                if now >= due:
                    _beats[beat] = interval_s, now + interval_s
                    beat()
