"""Notices work that gVisor makes much slower than Docker, since a time-out or a timed test can then cost a solve.

A program's own instructions run at full speed. Its system calls, page faults and new processes do not, and their cost
shows as the time of gVisor's kernel and of the kernel below it.
"""

import os
import time
from pathlib import Path
from typing import NamedTuple

from stockade.engine.cgroups import Cgroup

NOTABLE_S = 30
_IDLE_SHARE = 0.1  # of a processor. A sandbox that only waits uses less, but for hours


class Times(NamedTuple):
    """Seconds so far: on the clock, of the service's processor time, and of the kernels' part of that."""

    clock: float
    processor: float
    kernels: float


def read_times(cgroup: Cgroup, sandbox: int) -> Times:
    in_user, in_kernel = cgroup.processor_times()
    in_gvisor = int(Path(f"/proc/{sandbox}/stat").read_bytes().rpartition(b") ")[2].split()[11])
    return Times(time.monotonic(), in_user + in_kernel, in_kernel + in_gvisor / os.sysconf("SC_CLK_TCK"))


class Slowness:
    """Of one service. It adds up the kernels' time over the spans in which that was most of the work."""

    def __init__(self) -> None:
        self._last: Times | None = None
        self.seconds = 0.0

    def add(self, now: Times) -> None:
        if self._last:
            clock, processor, kernels = (new - old for new, old in zip(now, self._last, strict=True))
            if kernels >= max(processor / 2, clock * _IDLE_SHARE):
                self.seconds += kernels
        self._last = now
