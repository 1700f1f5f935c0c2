"""Remembers which policy file the user named for a task, so that a retry of it finds the same one.

The note lies in the user's own folder. A log may come from anyone, so it is never asked for a policy.
"""

import contextlib
import hashlib
import logging
import os
import time
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from stockade.spec.document import Frozen

log = logging.getLogger(__name__)

_KEPT_S = 90 * 86400


class Note(Frozen):
    version: Literal[1] = 1
    policy: Path | None  # None: the user named none


def remember(task: str, note: Note) -> None:
    """`task` is the same for every retry of one task, and for nothing else."""
    path = _path(task)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(note.model_dump_json(), encoding="utf-8")
        for other in path.parent.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another evaluation removed it
                if other.stat().st_mtime < time.time() - _KEPT_S:
                    other.unlink()
    except OSError as error:
        log.warning("stockade: %s: %s. A retry will need STOCKADE_POLICY again.", path.parent, error.strerror)


def recall(task: str) -> Note | None:
    try:
        return Note.model_validate_json(_path(task).read_bytes())
    except (OSError, ValidationError):
        return None


def _path(task: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return state / "stockade" / "tasks" / f"{hashlib.sha256(os.fsencode(task)).hexdigest()[:32]}.json"
