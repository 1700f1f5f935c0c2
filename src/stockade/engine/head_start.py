"""Waits until a service that has just started stops computing.

Docker takes a second or more from a container's start to its first command, and tasks count on that for servers
that no health check covers. Stockade takes milliseconds.
"""

import contextlib
import time
from pathlib import Path

from stockade.engine.cgroups import Cgroup

# A look reads the threads one by one, so it can miss work that passes between them.
_QUIET_LOOKS, _PAUSE_S = 4, 0.015


def await_quiet(cgroup: Cgroup, longest_s: float) -> None:
    deadline, quiet_looks = time.monotonic() + longest_s, 0
    while quiet_looks < _QUIET_LOOKS and time.monotonic() < deadline:
        time.sleep(_PAUSE_S)
        quiet_looks = 0 if any(map(_is_busy, cgroup.pids())) else quiet_looks + 1


def _is_busy(pid: int) -> bool:
    """By its threads' states and not by its use of the processor, which a crowded host may be denying it."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        threads = Path(f"/proc/{pid}/task").iterdir()
        return any((thread / "stat").read_bytes().rpartition(b") ")[2][:1] in (b"R", b"D") for thread in threads)
    return True  # it has only just ended
