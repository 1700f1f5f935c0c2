"""Notices work that gVisor makes much slower than Docker, since a time-out or a timed test can then cost a solve.

A program's own instructions run at full speed. Its system calls, page faults and new processes do not, and their cost
shows as the time of gVisor's kernel and of the kernel below it.
"""

import os
import time
from typing import NamedTuple

from stockade.engine.cgroups import Cgroup
from stockade.engine.process_table import stat_fields

NOTABLE_S = 30
_IDLE_SHARE = 0.1  # of a processor. A sandbox that only waits uses less, but for hours


class Times(NamedTuple):
    """Seconds so far: on the clock, of the service's processor time, and of the kernels' part of that."""

    clock: float
    processor: float
    kernels: float


class Slowness:
    """Of one service, over all its restarts. It adds up the kernels' time where that was most of the work."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self.sandbox: int | None = None  # gVisor's process, while the service has one
        self._last: Times | None = None
        self.seconds = 0.0

    def measure(self) -> None:
        if self.sandbox is not None:
            in_user, in_kernel = self._cgroup.processor_times()
            in_gvisor = int(stat_fields(self.sandbox)[11]) / os.sysconf("SC_CLK_TCK")
            self.add(Times(time.monotonic(), in_user + in_kernel, in_kernel + in_gvisor))

    def add(self, now: Times) -> None:
        if self._last:
            clock, processor, kernels = (new - old for new, old in zip(now, self._last, strict=True))
            if kernels >= max(processor / 2, clock * _IDLE_SHARE):
                self.seconds += kernels
        self._last = now
