"""The step caches: a disk for each user and Dockerfile, which only that Dockerfile's builds ever see.

A build moves its cache into its allocation, and moves it back once the disk is whole. So a kill at any moment loses a
cache, and never leaves a torn one.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

from pydantic import Field

from stockade.errors import HostError
from stockade.images.store import Denied, Layer
from stockade.spec.digests import digest_of
from stockade.spec.document import Frozen
from stockade.spec.home import Home
from stockade.spec.records import read_record

KEPT_S = 7 * 24 * 3600
# For each user. An author edits a few Dockerfiles, and a benchmark's hundreds would each keep a second copy.
MOST_KEPT = 20
_turns: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()


class CacheNotes(Frozen):
    """What the warden knows of a cache, whose disk it never reads."""

    version: Literal[1] = 1
    layers: dict[str, Layer] = Field(default_factory=dict)  # by the builder's name for each
    losses: dict[str, Denied] = Field(default_factory=dict)  # by step
    lossy_rules: frozenset[str] = frozenset()  # the digests of the rules under which any step went without something


class BuildCache:
    def __init__(self, home: Home, owner: int, scope: object) -> None:
        """`scope` is any JSON value. Builds share a cache if theirs are equal."""
        self._kept = _folder(home) / str(owner) / digest_of(scope).removeprefix("sha256:")

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with _turns.setdefault(self._kept, asyncio.Lock()):
            yield

    def notes(self) -> CacheNotes | None:
        with contextlib.suppress(HostError):  # it only saves time
            return read_record(self._kept / "notes.json", CacheNotes)
        return None

    def take(self, directory: Path, *, reuse: bool) -> Path:
        """Where the disk lies during a build. It is not there if there is none to reuse."""
        taken = directory / "cache"
        with contextlib.suppress(FileNotFoundError):
            self._kept.rename(taken if reuse else directory / "old-cache")
        taken.mkdir(exist_ok=True)
        return taken / "steps.ext4"

    def put_back(self, disk: Path, notes: CacheNotes) -> None:
        """It waits for the host's disk, so call it in a thread."""
        (disk.parent / "notes.json").write_text(notes.model_dump_json())
        for path in disk.parent.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        os.utime(disk.parent)
        self._kept.parent.parent.mkdir(mode=0o700, exist_ok=True)
        self._kept.parent.mkdir(exist_ok=True)
        disk.parent.rename(self._kept)


def prune_caches(home: Home, owner: int | None, unused_s: float, *, dry_run: bool = False) -> int:
    """Remove this user's caches, or everyone's, that are too many or have lain unused so long. Returns their size."""
    freed, used, newer = 0, {}, Counter[Path]()
    for kept in _folder(home).glob(f"{'*' if owner is None else owner}/*"):
        with contextlib.suppress(FileNotFoundError):  # a build has just taken it
            used[kept] = kept.stat().st_mtime
    for kept in sorted(used, key=used.__getitem__, reverse=True):
        newer[kept.parent] += not kept.suffix
        with contextlib.suppress(FileNotFoundError):
            if kept.suffix or time.time() - used[kept] >= unused_s or newer[kept.parent] > MOST_KEPT:
                size = sum(path.stat().st_blocks * 512 for path in kept.iterdir())
                if not dry_run:
                    doomed = kept if kept.suffix else kept.rename(kept.with_suffix(f".{secrets.token_hex(4)}"))
                    shutil.rmtree(doomed, ignore_errors=True)  # another prune may be at it too
                freed += size
    return freed


def _folder(home: Home) -> Path:
    return home.path / "build-caches"
