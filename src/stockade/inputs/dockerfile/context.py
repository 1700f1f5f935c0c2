"""A build's context: the files that .dockerignore leaves, their digest, and the tar in which they travel."""

import functools
import hashlib
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stockade.engine.framing import CHUNK_BYTES
from stockade.errors import InputError
from stockade.spec.files import read_text
from stockade.spec.quantities import show_size

MAX_FILES = 500_000
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


class Entry(NamedTuple):
    name: str
    mode: int
    size: int
    modified_ns: int
    changed_ns: int
    link: str  # a symbolic link's target, or the earlier name of the same file


class Rule(NamedTuple):
    text: str
    keeps: bool
    pattern: re.Pattern[str]


def read_rules(text: str, source: object) -> list[Rule]:
    rules = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("#") or not line.strip():
            continue
        glob = posixpath.normpath(line.strip().removeprefix("!").strip()).lstrip("/")
        try:
            pieces = re.findall(r"\*\*+/?|\[(?:\\.|[^\]])+\]|\\.|.", glob)
            pattern = re.compile("".join(map(_translate, pieces)) + r"(?:/|\Z)", re.DOTALL)
        except re.error:
            raise InputError(
                f"{source}, line {number}: {line!r:.80} is not a pattern.", "Correct its brackets."
            ) from None
        rules.append(Rule(glob, line.strip().startswith("!"), pattern))
    return rules


def _translate(piece: str) -> str:
    if piece.startswith("**"):
        return "(?:.*/)?" if piece.endswith("/") else ".*"
    if piece.startswith("["):
        return piece
    return {"*": "[^/]*", "?": "[^/]"}.get(piece) or re.escape(piece[-1])


def is_ignored(name: str, rules: Sequence[Rule]) -> bool:
    """The last rule that matches the path, or a folder above it, decides."""
    return not next((rule.keeps for rule in reversed(rules) if rule.pattern.match(name)), True)


def list_context(context: Path, dockerfile: Path | None, max_bytes: int) -> list[Entry]:
    """A link is listed as a link, so nothing outside the folder is ever read."""
    own = [Path(f"{dockerfile}.dockerignore")] if dockerfile else []
    ignore = next(filter(Path.exists, [*own, context / ".dockerignore"]), None)
    rules = read_rules(read_text(ignore), ignore) if ignore else []
    fix = "Name what the build does not need in .dockerignore"
    entries: list[Entry] = []
    waiting, total = [""], 0
    passed: dict[str, Entry] = {}  # ignored folders, which are sent after all if something below them is kept
    first_names: dict[tuple[int, int], str] = {}
    try:
        while waiting:
            folder = waiting.pop()
            for found in sorted(os.scandir(context / folder), key=lambda found: found.name):
                name, status = posixpath.join(folder, found.name), found.stat(follow_symlinks=False)
                entry = Entry(name, status.st_mode, 0, status.st_mtime_ns, status.st_ctime_ns, "")
                ignored = is_ignored(name, rules)
                if stat.S_ISDIR(entry.mode) and (not ignored or _may_keep_below(name, rules)):
                    waiting.append(name)
                    passed |= {name: entry} if ignored else {}
                if ignored or stat.S_IFMT(entry.mode) not in _TYPES:
                    continue
                if found.is_symlink():
                    entry = entry._replace(link=os.readlink(found.path))
                elif stat.S_ISREG(entry.mode):
                    first = first_names.setdefault((status.st_dev, status.st_ino), name)
                    entry = entry._replace(size=status.st_size) if first == name else entry._replace(link=first)
                entries += [passed.pop(above) for above in list(passed) if name.startswith(f"{above}/")]
                entries.append(entry)
                if (total := total + entry.size) > max_bytes:
                    limit = show_size(max_bytes)
                    raise InputError(f"{context} holds more than {limit}.", f"{fix}, or raise `build.budgets.disk`.")
                if len(entries) > MAX_FILES:
                    raise InputError(f"{context} holds more than {MAX_FILES} files.", f"{fix}.")
    except OSError as error:
        raise _unreadable(error) from None
    return entries


def _may_keep_below(folder: str, rules: Sequence[Rule]) -> bool:
    starts = (re.split(r"[*?\[\\]", rule.text)[0] for rule in rules if rule.keeps)
    return any(start.startswith(f"{folder}/") or f"{folder}/".startswith(start) for start in starts)


@functools.lru_cache(maxsize=256)
def context_digest(context: Path, entries: tuple[Entry, ...]) -> str:
    """Of names, modes and contents. The entries hold each file's times, so files are read again only once changed."""
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(ascii((entry.name, entry.mode, entry.size, entry.link)).encode())
        for chunk in _content(context, entry):
            digest.update(chunk)
    return digest.hexdigest()


def pack_context(context: Path, entries: Sequence[Entry], folder: str) -> Iterator[bytes]:
    """A tar without its end, so that one context can follow another."""
    for entry in [Entry("", stat.S_IFDIR | 0o755, 0, 0, 0, ""), *entries]:
        header = tarfile.TarInfo(f"{folder}/{entry.name}")
        header.mode, header.size, header.mtime = stat.S_IMODE(entry.mode), entry.size, entry.modified_ns // 10**9
        header.type, header.linkname = _TYPES[stat.S_IFMT(entry.mode)], entry.link
        if entry.link and header.isreg():
            header.type, header.linkname = tarfile.LNKTYPE, f"{folder}/{entry.link}"
        yield header.tobuf(tarfile.GNU_FORMAT)
        yield from _content(context, entry)
        yield bytes(-entry.size % tarfile.BLOCKSIZE)


def _content(context: Path, entry: Entry) -> Iterator[bytes]:
    if not stat.S_ISREG(entry.mode) or entry.link:
        return
    try:
        with (context / entry.name).open("rb") as file:
            left = entry.size
            while chunk := file.read(min(left, CHUNK_BYTES)):
                left -= len(chunk)
                yield chunk
            if left or os.fstat(file.fileno()).st_mtime_ns != entry.modified_ns:
                fix = "Build again, or name it in .dockerignore."
                raise InputError(f"{context / entry.name} changed while the build was reading it.", fix)
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> InputError:
    return InputError(f"{error.filename}: {error.strerror}.", "Make it readable, or name it in .dockerignore.")
