"""Opens and reads the files that a user names, without waiting for ever, and with errors that name them."""

import contextlib
import errno
import io
import os
import select
import stat
from pathlib import Path

from stockade.errors import InputError

MAX_FILE_BYTES = 1 << 20
PIPE_PATIENCE_S = 3.0


def open_regular(path: Path) -> io.BufferedReader:
    """For a file that is read in parts or more than once. Anything but an ordinary file is an OSError."""
    file = open(path, "rb", opener=_at_once)  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "not an ordinary file", str(path))
    return file


def open_stream(path: Path) -> io.BufferedReader:
    """For a file that is read once. It may be a pipe, since a secret or an archive may come from a command."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(path, "rb", opener=_at_once))
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            _await_writer(file.fileno())
        stack.pop_all()
    return file


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES, fix: str = "") -> bytes:
    try:
        with open_stream(path) as file:
            raw = file.read(limit + 1)  # a pipe or a device has no size to ask for
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.", fix or "Give the path of a file that you can read.") from None
    if len(raw) > limit:
        raise InputError(
            f"{path}: larger than the limit of {limit >> 20} MiB.", fix or "Check that this is the file you meant."
        )
    return raw


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with every line ending as a line feed."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text.", "Save it as plain text in UTF-8.") from None


def _at_once(path: str, flags: int) -> int:
    """Opening a named pipe would otherwise wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _await_writer(descriptor: int) -> None:
    """The caller's own pipe or terminal may take its time. A named pipe or a device may have nobody behind it."""
    ends = os.pipe()
    is_callers = os.isatty(descriptor) or os.fstat(descriptor).st_dev == os.fstat(ends[0]).st_dev
    for end in ends:
        os.close(end)
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    ready = poller.poll(None if is_callers else PIPE_PATIENCE_S * 1000)
    if not ready:
        raise OSError(errno.ETIMEDOUT, f"a pipe or a device that gave nothing for {PIPE_PATIENCE_S:g} s")
    if not ready[0][1] & select.POLLIN:  # or a failed command, or a second reading, would mean the default policy
        raise OSError(errno.ENODATA, "a pipe that gave nothing, or has been read already")
    os.set_blocking(descriptor, True)
