"""What the client needs to stock the store: the tools, progress bars, and one turn at a time for each job."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from stockade.engine.framing import CHUNK_BYTES
from stockade.errors import HostError, InputError
from stockade.spec.files import open_stream
from stockade.spec.home import Home
from stockade.spec.hosts import client_home, named_address
from stockade.tools.installed import installed_tools

if TYPE_CHECKING:
    from rich.progress import Progress

_bars: "Progress | None" = None


def say(line: str) -> None:
    """Print a line that may hold a guest's text to standard error."""
    print("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line.expandtabs()), file=sys.stderr)


@contextlib.contextmanager
def progress(label: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and one line elsewhere. Gives a function that takes the bytes done so far."""
    global _bars
    if not sys.stderr.isatty():
        say(f"{label} ...")
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

    # Jobs that overlap share one display, since two would draw over each other.
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeElapsedColumn()
    bars = _bars = _bars or Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bars.add_task(ascii(label)[1:-1], total=total_bytes)
    bars.start()
    try:
        yield lambda done: bars.update(task, completed=done)
    finally:
        bars.remove_task(task)
        if not bars.tasks:
            bars.stop()


async def counted(chunks: AsyncIterable[bytes], show: Callable[[int], None]) -> AsyncIterator[bytes]:
    done = 0
    async for chunk in chunks:
        show(done := done + len(chunk))
        yield chunk


async def read_file(path: Path) -> AsyncIterator[bytes]:
    try:
        async with anyio.wrap_file(await anyio.to_thread.run_sync(open_stream, path)) as file:
            while chunk := await file.read(4 * CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.", "Give a path that you can read.") from None


def tools_bin() -> Path | None:
    """A machine whose cells run on another host needs no set-up, and then uses its own `skopeo` and `tar`."""
    try:
        return installed_tools().tree.bin
    except HostError:
        if named_address():
            return None
        raise


def _program(name: str, wrappers: Path | None) -> str:
    """One of the tools, or else the user's own, such as `docker`."""
    if path := shutil.which(name, path=wrappers) or shutil.which(name):
        return path
    raise HostError(f"`{name}` is not installed on this machine.", "Install it, or put it on PATH.")


@contextlib.asynccontextmanager
async def output_of(
    argv: Sequence[str | Path],
    failure: Callable[[str], Exception],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> AsyncIterator[AsyncIterator[bytes]]:
    """What a tool prints. If it fails, the stream raises before its end, so that half an archive is never stored."""
    wrappers = tools_bin()
    command = [_program(str(argv[0]), wrappers), *argv[1:]]
    if wrappers:
        command = [wrappers / "setpriv", "--pdeathsig", "TERM", *command]
    with tempfile.TemporaryFile() as errors:
        process = await anyio.open_process(
            command, stdin=subprocess.DEVNULL, stderr=errors, env=os.environ | dict(env or {}), cwd=cwd
        )

        async def chunks() -> AsyncIterator[bytes]:
            assert process.stdout
            async for chunk in process.stdout:
                yield chunk
            if await process.wait():
                errors.seek(max(0, errors.seek(0, os.SEEK_END) - 3000))
                raise failure(errors.read().decode(errors="replace").strip())

        try:
            yield chunks()
        finally:
            with anyio.move_on_after(30, shield=True):
                if process.returncode is None:
                    process.terminate()
                await process.aclose()


async def run_tool(
    argv: Sequence[str | Path],
    failure: Callable[[str], Exception],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> bytes:
    async with output_of(argv, failure, env=env, cwd=cwd) as chunks:
        return b"".join([chunk async for chunk in chunks])


def scratch_root() -> Path:
    """Images are large, and /tmp is often memory."""
    return Path(os.environ.get("TMPDIR") or "/var/tmp")


@contextlib.contextmanager
def scratch_folder(prefix: str = "stockade-") -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=prefix, dir=scratch_root()) as folder:
        yield Path(folder).absolute()


@contextlib.asynccontextmanager
async def turn(job: str) -> AsyncIterator[None]:
    """Wait until no other task or process is at this job. The kernel frees the turn of one that dies."""
    place = named_address() or Home.from_environment().path
    key = hashlib.sha256(f"{os.geteuid()} {place} {job}".encode()).hexdigest()
    async with (_turn_by_socket if sys.platform == "linux" else _turn_by_file)(key):
        yield


@contextlib.asynccontextmanager
async def _turn_by_file(key: str) -> AsyncIterator[None]:
    (folder := client_home().path / "turns").mkdir(parents=True, exist_ok=True)
    with (folder / key).open("ab") as token:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(token, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await anyio.sleep(0.2)
        yield


@contextlib.asynccontextmanager
async def _turn_by_socket(key: str) -> AsyncIterator[None]:
    """Only Linux has these sockets. They need no folder, which a user without a home would lack."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as token:
        while True:
            with contextlib.suppress(OSError):
                token.bind(f"\0stockade-{key}")
                break
            await anyio.sleep(0.2)
        yield
