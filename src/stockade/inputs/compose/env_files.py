"""Reads an `env_file`, or the `.env` beside a compose file, as Compose does."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from stockade.errors import InputError
from stockade.inputs.compose.variables import Variables
from stockade.spec.files import read_text

_QUOTED = re.compile(r"""[^=]*=\s*(['"])((?:\\.|(?!\1)[^\\])*)""", re.DOTALL)
_ESCAPES = dict(zip('abfnrtv\\"', '\a\b\f\n\r\t\v\\"', strict=True)) | {"$": "$$"}


def read_env_file(path: Path, variables: Variables, earlier: Mapping[str, str | None]) -> dict[str, str | None]:
    """`earlier` with the file's lines added. A value that is not in single quotes may name an earlier one."""
    values = dict(earlier)
    for line in parse_stream(io.StringIO(read_text(path))):
        if line.error:
            raise InputError(f"{path}, line {line.original.line}: not NAME=value.", "Correct or remove the line.")
        if not line.key:
            continue
        # The parser's own reading of a backslash is not Compose's.
        quoted = _QUOTED.match(line.original.string)
        if line.value is None:
            values[line.key] = None
            continue
        if quoted and quoted[1] == "'":
            values[line.key] = _unescaped(quoted[2], {"'": "'"})
            continue
        try:
            values[line.key] = variables.expand(_unescaped(quoted[2], _ESCAPES) if quoted else line.value, values)
        except InputError as error:
            raise InputError(f"{path}, line {line.original.line}: {error.message}", error.fix) from None
    return values


def _unescaped(text: str, escapes: Mapping[str, str]) -> str:
    return re.sub(r"(?s)\\(.)", lambda found: escapes.get(found[1], found[0]), text)


def read_raw_env_file(path: Path) -> dict[str, str | None]:
    """`format: raw`, in which all that follows the first `=` is the value."""
    lines = (line.lstrip().partition("=") for line in read_text(path).splitlines())
    return {name: value if equals else None for name, equals, value in lines if name and not name.startswith("#")}
