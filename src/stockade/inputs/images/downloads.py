"""The folders in which pulled layers wait. They can be gigabytes, so those of a killed pull are cleared later."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from stockade.inputs.images.tools import scratch_folder, scratch_root

_PREFIX = "stockade-download-"


@contextlib.contextmanager
def download_folder() -> Iterator[Path]:
    clear_abandoned()
    with scratch_folder(_PREFIX) as folder, _locked(folder, fcntl.LOCK_SH):
        yield folder


def clear_abandoned() -> None:
    """Only the caller's own. An empty one may be so new that its pull has not yet locked it."""
    for folder in scratch_root().glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and any(folder.iterdir()):
                with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
