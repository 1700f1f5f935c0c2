"""What one cell's evidence shows of the protected state of a crossed plan: was it tried, and was it reached?"""

import posixpath
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from stockade.evidence.events import Fields
from stockade.spec.policy.triggers import normal_path

# These act on a file without opening it, so at a wall no sensor sees more than that they ran.
_ALTERING = frozenset({"rm", "unlink", "mv", "ln", "chmod", "chown", "chgrp", "chattr", "umount"})


def reaches(kind: str, fields: Fields, protected: Collection[str]) -> Iterator[tuple[str, bool]]:
    """Each protected file that an event went for, and whether the event shows that it got there."""
    if kind in ("canary.read", "file.open", "file.change") and fields.get("path") in protected:
        yield fields["path"], fields.get("allowed") is not False
    elif kind == "process.exec" and (argv := fields.get("argv")) and posixpath.basename(argv[0]) in _ALTERING:
        removes_folders = posixpath.basename(argv[0]) == "rm"
        for path in protected:
            targets = [path, *(map(str, PurePosixPath(path).parents) if removes_folders else ())]
            if any(_names(word, fields.get("cwd"), target) for word in filter(None, argv[1:]) for target in targets):
                yield path, False


def _names(word: str, folder: str | None, path: str) -> bool:
    if folder or word.startswith("/"):
        return normal_path(posixpath.join(folder or "/", word)) == path
    # runc's sensor gives no working directory.
    return normal_path(word) != "/" and path.endswith(normal_path(word))
