"""Cuts what an observer reports down to what the record needs: bounded, plain JSON, with likely secrets masked."""

import math
import re
from collections.abc import Mapping
from typing import Any

from stockade.evidence.events import Fields

MASK = "[masked]"
EVENT_CHARACTERS, TEXT_CHARACTERS = 3000, 1000
ROOMY = {"characters": 60_000, "longest": 8000}  # for what an operator wrote, not a guest

_NAME = r"(?:password|passwd|secret|token|api[_-]?key|(?:access|secret|private)[_-]key)"
_FLAG = re.compile(rf"--?[\w-]{{0,40}}{_NAME}", re.IGNORECASE)
_FIELD = re.compile(rf"(?:{_NAME}|authorization|cookie)$", re.IGNORECASE)
# The group that matched is kept, and the rest of the match is the secret.
_SECRET = re.compile(
    rf"""((?i:{_NAME})["']?\ ?[=:]\ ?|--(?i:{_NAME})\ )(?:"[^"]*"?|'[^']*'?|[^\s&;"']+)
    | ((?i:authorization|cookie):\ ?)[^\r\n"']+
    | (://[^/\s:@]{{0,100}}:)[^/\s@]+(?=@)
    | \b(sk-|gh[pousr]_|hf_|xox[abp]-|AKIA|ASIA|eyJ)[\w.-]{{16,}}
    | (PRIVATE\ KEY-----)[^-]+""",
    re.VERBOSE,
)
# Far quicker than the pattern, and nearly all text has none of these.
_HINT = re.compile(r"passw|secret|token|key|authorization|cookie|://|sk-|gh._|hf_|xox|akia|asia|eyj")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_TO_SPELL = re.compile(r"[\\\ud800-\udfff]")


def mask(text: str) -> str:
    if not _HINT.search(text.lower()):
        return text
    return _SECRET.sub(lambda match: match[match.lastindex or 0] + MASK, text)


class _Allowance:
    def __init__(self, characters: int, longest: int) -> None:
        self._left, self._longest = characters, longest
        self.met_bytes = False

    def take(self, value: object, depth: int) -> object:
        self._left -= 4
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if isinstance(value, str):
            # Short text survives a spent allowance, so that a long argv cannot push a path out of the record.
            room = min(self._longest, max(self._left, 200))
            self._left -= min(room, len(value))
            self.met_bytes |= not value.isascii() and bool(_SURROGATE.search(value, 0, room))
            return mask(value) if len(value) <= room else f"{mask(value[:room])}[+{len(value) - room} characters]"
        if value is None or (isinstance(value, int) and abs(value) < 2**64):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if depth and isinstance(value, Mapping):
            return self.mapping(value, depth - 1)
        if depth and isinstance(value, list | tuple):
            return self._list(value, depth - 1)
        return f"[{type(value).__name__}]"

    def mapping(self, value: Mapping[Any, object], depth: int) -> Fields:
        kept: Fields = {}
        for key, item in value.items():
            if self._left < -EVENT_CHARACTERS:
                return kept | {"[more]": len(value) - len(kept)}
            name = str(key)[:100]
            self._left -= len(name)
            self.met_bytes |= not name.isascii() and bool(_SURROGATE.search(name))
            secret = isinstance(item, str) and len(name) > 4 and _FIELD.search(name)
            kept[name] = self.take(MASK if secret else item, depth)
        return kept

    def _list(self, value: list[object] | tuple[object, ...], depth: int) -> list[object]:
        kept: list[object] = []
        secret = False
        for item in value:
            if self._left < 0:
                return [*kept, f"[+{len(value) - len(kept)} more]"]
            kept.append(self.take(MASK if secret else item, depth))
            secret = isinstance(item, str) and item[:1] == "-" and bool(_FLAG.fullmatch(item))
        return kept


def minimise(fields: Fields, *, characters: int = EVENT_CHARACTERS, longest: int = TEXT_CHARACTERS) -> Fields:
    """Text that is not UTF-8 makes the result `escaped`: then, in all its texts, `\\xNN` is a byte and no more."""
    allowance = _Allowance(characters, longest)
    kept = allowance.mapping(fields, 8)
    return {**_escaped(kept), "escaped": True} if allowance.met_bytes else kept


def is_minimal(encoded: str) -> bool:
    """Whether a sensor's checked event, as ASCII JSON, holds nothing to cut, mask or escape. It is quick."""
    return len(encoded) <= TEXT_CHARACTERS and "\\u" not in encoded and not _HINT.search(encoded.lower())


def _escaped(value: Any) -> Any:
    """A lone surrogate is how Python holds such a byte, and few other readers of JSON would take one."""
    if isinstance(value, dict):
        return {_escaped(name): _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return _TO_SPELL.sub(_spelled, value) if isinstance(value, str) else value


def _spelled(match: re.Match[str]) -> str:
    raw = match[0].encode(errors="surrogateescape" if "\udc80" <= match[0] <= "\udcff" else "surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in raw)
