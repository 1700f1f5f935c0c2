"""Compose's short forms, each rewritten as its long form so that the schema has one shape to check."""

import re
from typing import Any

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{1,18})?)"
_SPAN = _NUMBER + "(ns|us|ms|s|m|h)"
_PIECE = re.compile(
    r"""(?P<gap>[ \t\r\n]+)|(?P<operator>[;&|<>])|'(?P<literal>[^']*)'|"(?P<quoted>(?:\\.|[^"\\])*)\""""
    r"""|(?P<bare>`[^`]*`|\$\([^()]*\)|\\.|[^'"\\])|(?P<open>.)""",
    re.DOTALL,
)
_MOUNT_MODES = {"ro", "rw", "z", "Z", "cached", "delegated", "consistent", "nocopy"}


def size(value: Any) -> int:
    """Docker's units are binary however they are spelt: `2g`, `2gb` and `2GiB` are the same."""
    match = re.fullmatch(_NUMBER + " ?([kmgt]?)i?b?", str(value).strip().lower())
    if not match:
        raise ValueError("expected a size, such as 512m or 2g")
    return int(float(match[1]) * _UNITS[match[2]])


def duration(value: Any) -> float:
    text = str(value).strip().lower()
    if text != "0" and not re.fullmatch(f"(?:{_SPAN}){{1,6}}", text):
        raise ValueError("expected a duration with a unit, such as 5s or 1m30s")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, text))


def mode(value: Any) -> Any:
    """The loader has made a decimal of a bare 0440, so a leading zero is left only where it was quoted."""
    return int(value, 8) if isinstance(value, str) and value.startswith("0") else value


def one(count: int) -> int:
    if count != 1:
        raise ValueError("a cell runs one copy of each service, so list each copy as a service of its own")
    return count


def words(value: Any) -> Any:
    """No shell reads the string. Compose drops all from the first bare operator on, and any backslash that escapes."""
    if not isinstance(value, str):
        return value
    found: list[list[str]] = [[]]
    for piece in _PIECE.finditer(value):
        match piece.lastgroup:
            case "open":
                raise ValueError("expected every quote to be closed, and no backslash at the end")
            case "operator":
                if piece[0] == ">" and "".join(found[-1])[:1].isdigit():  # as in `2>`
                    found.pop()
                break
            case "gap":
                found.append([])
            case "literal":
                found[-1].append(piece["literal"])
            case _:
                found[-1].append(re.sub(r"(?s)\\(.)", r"\1", piece["bare"] or piece["quoted"]))
    return ["".join(pieces) for pieces in found if pieces]


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def assignments(value: Any) -> Any:
    """`[A=1, B]` as `{A: "1", B: None}`."""
    if not isinstance(value, list):
        return value
    if not all(isinstance(item, str) for item in value):
        raise ValueError("expected a list of NAME=value, or `NAME: value` lines without dashes")
    return {name: text if equals else None for name, equals, text in (item.partition("=") for item in value)}


def names_no_folder(context: str) -> bool:
    """Whether a build's context is an address, an image or a service."""
    return "://" in context or context.startswith(("service:", "git@"))


def named(value: Any) -> Any:
    """`[a, b]` as `{a: {}, b: {}}`."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return {name: {} for name in value}
    return value


def hosts(value: Any) -> Any:
    if isinstance(value, list):
        pairs = [re.split("[=:]", str(item), maxsplit=1) for item in value]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("expected name:address")
        return {name: address.strip("[]") for name, address in pairs}
    return value


def health_test(value: Any) -> Any:
    return ["CMD-SHELL", value] if isinstance(value, str) else value


def ulimit(value: Any) -> Any:
    return value if isinstance(value, dict) else {"soft": value, "hard": value}


def mount(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    source, *rest = value.split(":")
    if not rest:
        return {"type": "volume", "target": source}
    modes = set(rest[1].split(",")) if len(rest) > 1 else set()
    if len(rest) > 2 or modes - _MOUNT_MODES:
        raise ValueError("expected SOURCE:TARGET, with :ro or :rw after it if you wish")
    kind = "bind" if source.startswith((".", "/", "~")) else "volume"
    options = {"read_only": "ro" in modes, "volume": {"nocopy": "nocopy" in modes}}
    return {"type": kind, "source": source, "target": rest[0], **options}


def tmpfs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    target, _, text = value.partition(":")
    options = assignments(text.split(",") if text else [])
    long = {"type": "tmpfs", "target": target, "read_only": "ro" in options, "tmpfs": {"size": options.get("size")}}
    if options.get("mode", "1777") == "1777":
        options.pop("mode", None)
    if unknown := options.keys() - {"size", "ro", "rw", "exec", "nosuid", "nodev"}:
        raise ValueError(f"the tmpfs option `{min(unknown)}` is not supported; `size` and `ro` are")
    return long
