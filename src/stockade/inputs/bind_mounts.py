"""Streams a task's bind mounts as one tar. They are read here, with the caller's rights, and links are not followed."""

import contextlib
import tarfile
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import IO

import anyio

from stockade.engine.framing import CHUNK_BYTES
from stockade.errors import InputError
from stockade.spec.quantities import show_size


async def archive(copies: Mapping[str, Path], limit: int) -> AsyncIterator[bytes]:
    with tempfile.TemporaryFile() as file:
        await anyio.to_thread.run_sync(_write, file, copies, limit)
        file.seek(0)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _write(file: IO[bytes], copies: Mapping[str, Path], limit: int) -> None:
    def vetted(member: tarfile.TarInfo) -> tarfile.TarInfo:
        if file.tell() + member.size > limit:
            raise InputError(
                f"{path} does not fit into the cell's disk of {show_size(limit)}.",
                "Bind less, or raise `budgets.disk` in the policy.",
            )
        # The host's owners mean nothing in a cell, and differ from one user's checkout to the next.
        member.uid = member.gid = 0
        return member

    with contextlib.closing(tarfile.open(fileobj=file, mode="w")) as tar:
        for name, path in copies.items():
            try:
                tar.add(path.resolve(), name, filter=vetted)
            except OSError as error:
                raise InputError(f"{error.filename}: {error.strerror}.", "Bind only what you can read.") from None
