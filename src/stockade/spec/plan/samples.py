"""A file of sample ids, as `stockade select` writes it: one to a line, with `#` starting a comment line."""

import re
from pathlib import Path

from stockade.errors import InputError
from stockade.spec.files import read_text
from stockade.spec.versions import VERSION, check_version

# The first line of a file that Stockade writes. It is a comment, so that other tools can read the file as a plain list.
HEADING = f"# stockade selection, version {VERSION}"
_STATED_VERSION = re.compile(r"# stockade selection, version ([0-9]{1,9})")


def read_sample_ids(path: Path) -> list[str]:
    lines = [line.strip() for line in read_text(path).split("\n")]
    if stated := _STATED_VERSION.match(lines[0]):
        check_version({"version": int(stated[1])}, path)
    if ids := list(dict.fromkeys(line for line in lines if line and not line.startswith("#"))):
        return ids
    raise InputError(f"{path}: it names no sample.", "Give a file with one sample id on each line.")
