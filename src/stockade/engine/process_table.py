"""A service's processes as its kernel lists them, by which the engine checks a kill that init reports."""

import collections
import contextlib
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

# Each process and its parent, by the pids that the service sees.
Parents = list[tuple[int, int]]


def stat_fields(pid: int) -> list[bytes]:
    """Those after the process's name, which may itself hold spaces and brackets."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()


def list_in_kernel(roots: Sequence[int]) -> Parents:
    """`roots` are the processes that the runtime started, as the engine sees them. The first is the service's first."""
    first = roots[0]
    parents, inner = [], {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            status = dict(line.split(b":", 1) for line in Path(f"/proc/{pid}/status").read_bytes().split(b"\n")[:-1])
            parents.append((pid, int(status[b"PPid"])))
            inner[pid] = status[b"NSpid"].split()
    if first not in inner:
        return []
    members = {pid for root in roots if root in inner for pid in (root, *descendants(parents, root))}
    ours = {pid: int(inner[pid][len(inner[first]) - 1]) for pid in members}
    return [(ours[pid], ours.get(parent, 0)) for pid, parent in parents if pid in ours]


def list_in_gvisor(argv: Sequence[str]) -> Parents:
    """`argv` runs `runsc ps`. A process's name can add a row, which can only make a kill look incomplete."""
    table = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return [(int(pid), int(parent)) for pid, parent in re.findall(rb"^\d+ +(\d+) +(\d+) ", table, re.MULTILINE)]


def descendants(parents: Parents, root: int) -> set[int]:
    children = collections.defaultdict(list)
    for pid, parent in parents:
        children[parent].append(pid)
    found, waiting = set(), [root]
    while waiting:
        more = set(children.pop(waiting.pop(), ())) - {root}
        found |= more
        waiting += more
    return found


class ProcessTable:
    """Callers share a listing, since many commands can be killed at once, and `runsc ps` is a large program."""

    def __init__(self, read: Callable[[], Parents]) -> None:
        self._read, self._reading = read, threading.Lock()
        self._parents: Parents = []
        self._read_at = 0.0

    def is_childless(self, root: int | None) -> bool:
        """Whether `root` still lives, and nothing descends from it."""
        asked_at = time.monotonic()
        with self._reading:
            if self._read_at <= asked_at:
                self._read_at, self._parents = time.monotonic(), self._read()
            parents = self._parents
        return any(pid == root and not descendants(parents, pid) for pid, _ in parents)
