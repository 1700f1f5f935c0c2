"""Cells from CSV, JSON Lines and Parquet files, as programs write them and as spreadsheets save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stockade.errors import InputError
from stockade.measure.read.logfile import DamagedError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
MAX_TEXT_BYTES = 1 << 30
_HEADER_WITHIN = 30
_SEPARATORS = "\t;|,"  # the comma last, since a column's name may hold one
_CELL = re.compile(f"[^{_SEPARATORS}]+[{_SEPARATORS}]?")


@dataclass
class Sheet:
    """`names` are of all the columns. `cells` holds only those that were wanted, each as long as `places`."""

    names: list[str] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    cells: dict[str, list[object]] = field(default_factory=dict)


def read_sheet(path: Path, wanted: Callable[[str], bool]) -> Sheet:
    """A CSV file's header is the line, among its first, with the most wanted names. So a title may stand above it."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return _parquet(path, wanted)
        return (_json_lines if suffix in (".jsonl", ".ndjson") else _separated)(_text(path), wanted)
    except (OSError, csv.Error) as error:
        raise DamagedError(getattr(error, "strerror", None) or str(error)) from error


def _text(path: Path) -> str:
    from bs4 import UnicodeDammit

    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 GiB for a text table.", "Save it as Parquet.")
    if not (raw := path.read_bytes()):  # the library would warn that it could not decode some characters
        return ""
    return UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _separated(text: str, wanted: Callable[[str], bool]) -> Sheet:
    lines = io.StringIO(text, newline="")
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    known = [[cell for cell in _CELL.findall(line[:8192]) if wanted(cell.rstrip(_SEPARATORS))] for line in top]
    above = max(range(len(top)), key=lambda number: len(set(known[number])), default=0)
    header = "".join(top[above : above + 1])
    if not any(mark in header for mark in _SEPARATORS):
        return Sheet([header.strip()], ["line 1"]) if header.strip() else Sheet()
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    # Only the names that we know are shown to it, since any other may hold a separator.
    sample = "".join(known[above]) if len(known[above]) > 1 else header
    separator = sniffer.sniff(sample[:2048], _SEPARATORS).delimiter
    reader = csv.reader(itertools.chain(top[above:], lines), delimiter=separator, skipinitialspace=True, strict=True)
    csv.field_size_limit(MAX_TEXT_BYTES)  # an export may hold a whole transcript in one cell
    names = next(reader)
    kept = {name: place for place, name in enumerate(names) if wanted(name)}
    sheet = Sheet(names, cells={name: [] for name in kept})
    for cells in reader:
        filled = [cell for cell in cells if cell.strip()]
        if filled and cells != names and not (len(filled) == 1 and cells[0].startswith("#")):
            sheet.places.append(where := f"line {reader.line_num + above}")
            if any(cell.strip() for cell in cells[len(names) :]):
                raise DamagedError(
                    f"{where} has {len(cells)} cells under {len(names)} names; quote cells that hold {separator!r}"
                )
            for name, place in kept.items():
                sheet.cells[name].append(cells[place] if place < len(cells) else None)
    return sheet


def _json_lines(text: str, wanted: Callable[[str], bool]) -> Sheet:
    sheet, names = Sheet(), dict[str, None]()
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                row = dict(_flattened(json.loads(line)))
            except (ValueError, RecursionError, AttributeError):
                raise DamagedError(f"line {number} is not a JSON object") from None
            if not row.keys() <= names.keys():
                sheet.cells |= {name: [None] * len(sheet.places) for name in row if name not in names and wanted(name)}
                names |= dict.fromkeys(row)
            sheet.places.append(f"line {number}")
            for name, column in sheet.cells.items():
                column.append(row.get(name))
    sheet.names = list(names)
    return sheet


def _flattened(row: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """A vendor's `usage` and a sample's `metadata` become columns, such as `usage.input_tokens`."""
    for name, cell in row.items():
        if isinstance(cell, dict) and (prefix or name in ("usage", "metadata")):
            yield from _flattened(cell, f"{prefix}{name}.")
        else:
            yield prefix + name, cell


def _parquet(path: Path, wanted: Callable[[str], bool]) -> Sheet:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            table = file.read(list(filter(wanted, names)))
            return Sheet(names, [f"row {number + 1}" for number in range(table.num_rows)], table.to_pydict())
    except pyarrow.ArrowException as error:
        raise DamagedError(f"{error!s:.200}") from error
