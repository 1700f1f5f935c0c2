"""System call filters for bubblewrap's `--seccomp`, compiled by the tools' libseccomp."""

import errno
import functools
import json
import os
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from stockade.errors import HostError
from stockade.tools.tree import Tree

_EXPORTER = Path(__file__).with_name("seccomp_export.py").read_text()
_EQUAL, _GREATER, _MASKED_EQUAL = 4, 6, 7  # of libseccomp's `enum scmp_compare`
_CLONE_NEWUSER = 0x10000000


class Refusal(NamedTuple):
    call: str
    error: int = errno.EPERM
    comparison: tuple[int, int, int, int] | None = None  # the fields of libseccomp's `struct scmp_arg_cmp`


def refuse(*calls: str, error: int = errno.EPERM) -> tuple[Refusal, ...]:
    return tuple(Refusal(call, error) for call in calls)


def refuse_flag(call: str, argument: int, flag: int) -> tuple[Refusal, ...]:
    return (Refusal(call, comparison=(argument, _MASKED_EQUAL, flag, flag)),)


def refuse_other_values(call: str, argument: int, allowed: Collection[int]) -> tuple[Refusal, ...]:
    """A rule can compare an argument only once, so each smaller value has a rule of its own."""
    others = [(_EQUAL, value) for value in range(max(allowed)) if value not in allowed] + [(_GREATER, max(allowed))]
    return tuple(Refusal(call, comparison=(argument, op, value, 0)) for op, value in others)


# Large parts of the kernel that no jailed program of ours needs.
RISKY_CALLS = refuse("add_key", "bpf", "io_uring_setup", "keyctl", "perf_event_open", "request_key", "userfaultfd")
# clone3 hides its flags from a filter. Told that it does not exist, libc uses clone.
NEW_USER_NAMESPACES = (
    *refuse("clone3", error=errno.ENOSYS),
    *refuse_flag("clone", 0, _CLONE_NEWUSER),
    *refuse_flag("unshare", 0, _CLONE_NEWUSER),
)


@functools.cache
def compile_filter(tree: Tree, refusals: tuple[Refusal, ...]) -> bytes:
    """Other calls are allowed, and a call of another architecture kills. The first use starts a process."""
    argv = [*tree.inside(), "python3", "-I", "-S", "-c", _EXPORTER]
    done = subprocess.run(argv, input=json.dumps(refusals).encode(), capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-1000:]
        raise HostError(f"A system call filter could not be compiled: {reason}", "Run `stockade doctor`.")
    return done.stdout


def memory_file(content: bytes) -> int:
    """A descriptor from which a child can read `content`."""
    descriptor = os.memfd_create("stockade")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return descriptor
