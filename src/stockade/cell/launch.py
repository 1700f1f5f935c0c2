"""What an engine is started from, and what starting it gives: the same on the host and in a microVM."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from stockade.engine.cgroups import Cgroup
from stockade.engine.framing import Message
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.microvm import Isolation, MicroVM


@dataclass(frozen=True)
class EngineSpec:
    """All that is fixed before an engine starts. Started engines of one spec can stand in for each other."""

    isolation: Isolation
    task: str  # printable, for `ps`
    disks: tuple[Path, ...]  # one for each layer, however many images have it
    runtimes: tuple[str, ...]  # "runc", "runsc" or both
    budgets: Budgets
    microvm: MicroVM
    allow_emulation: bool
    kept: Path | None = None  # an ended cell's scratch disk, to lie read-only under the new one
    cache: Path | None = None  # a build's second writable disk


@dataclass(frozen=True)
class Layout:
    """Where things lie, as the engine sees them."""

    init: str
    scratch: str  # a block device
    layers: list[str]  # block devices, in the order of `EngineSpec.disks`
    packs: dict[str, list[int]]  # devices that the engine must first cut into partitions, with their sizes
    cgroup: str  # the engine makes its own below this
    runtimes: dict[str, list[str]]  # each one's command and standing flags
    id_base: int  # the id that root in a container has outside it
    guest: bool
    kept: str | None  # a block device, if `EngineSpec.kept` is set
    cache: str | None  # a block device


@dataclass(frozen=True)
class Launch:
    channel: socket.socket
    layout: Layout
    workload: Cgroup  # on the host: what a freeze stops and what usage is read from
    facts: Message  # versions and the like, for the log
    last_words: Callable[[], str]  # why the engine or its hypervisor ended, as far as the host can tell
    process: asyncio.subprocess.Process
    slowness: float = 1  # deadlines that Stockade sets for itself are this many times longer
    hang_timeout_s: float | None = None  # an engine that is silent for this long is given up
    console: Callable[[], str] = field(default=lambda: "")  # its last words, as a clause to end a message
    flush: Callable[[], None] = field(default=lambda: None)  # writes the scratch disk's cache out, for a capture
