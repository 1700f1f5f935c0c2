"""Adds up a table's token columns. Vendors differ on whether input tokens include those read from the cache."""

import math
import re
from collections.abc import Mapping, Sequence

from stockade.errors import InputError
from stockade.measure.read.columns import plain
from stockade.measure.read.table_values import Column
from stockade.measure.runs import Usage

_READS = ("cache_beside_input", "cache_within_input", "cache_read")
TOKEN_FIELDS = ("tokens", "input_tokens", "output_tokens", "thinking_tokens", *_READS, "cache_write")
_CACHED = re.compile(
    r"(?=.*cache)(?=.*(tok|read|writ|creat|input))(?!.*(uncached|miss|cost|usd|price|share|rate|ratio))"
)
_ROUNDING = len(TOKEN_FIELDS)


def usages(taken: Mapping[str, Sequence[Column]], ignored: Sequence[str], notes: list[str]) -> list[Usage]:
    columns = {field: taken[field][0] for field in TOKEN_FIELDS if field in taken}
    path, places = taken["task"][0].path, taken["task"][0].places
    blank: list[float | None] = [None] * len(places)
    counts = {field: column.numbers(whole=True) for field, column in columns.items()}
    if fractions := sum(count % 1 > 0 for column in counts.values() for count in column if count):
        notes.append(f"{path}: {fractions} token counts have a fraction, and were rounded up.")
    reads = [field for field in _READS if field in counts]
    if any(counts[field] != counts[reads[0]] for field in reads):
        raise InputError(
            f"{path}: the cache reads could be {' or '.join(repr(columns[field].name) for field in reads)}.",
            f"Leave one out, as in --column {reads[-1]}=none",
        )
    fields = ("tokens", "input_tokens", "output_tokens", "thinking_tokens", next(iter(reads), ""), "cache_write")
    rows = [
        [None if count is None else math.ceil(count) for count in row]
        for row in zip(*(counts.get(field, blank) for field in fields), strict=True)
    ]
    summed = [row for row in rows if not row[0] and row[1] is not None and row[2] is not None]
    if summed and (unread := [name for name in ignored if _CACHED.match(plain(name))]):
        _ask_about(unread, columns)
    beside = _is_beside(columns, rows, must_know=any(row[4] or row[5] for row in summed))
    if summed and (reads or "cache_write" in columns):
        notes.append(f"{path}: cache tokens were {'added to' if beside else 'taken to be part of'} the input tokens.")
    if not any(row[0] for row in rows) and not summed:
        notes.append(
            f"{path} gives no total of tokens, so its rates have no budget. Name one with --column tokens=NAME."
        )
    found = []
    costs = taken["cost"][0].numbers() if "cost" in taken else blank
    for place, (total, given, output, thinking, read, written), cost in zip(places, rows, costs, strict=True):
        output = None if output is None else output + (thinking or 0)
        cached = (read or 0) + (written or 0)
        parts = (output or 0) + ((given or 0) + cached if beside else max(given or 0, cached))
        if total and total + _ROUNDING < parts:
            raise InputError(
                f"{path}, {place}: {columns['tokens'].name} is {total:,}, but its parts come to {parts:,}"
                f"{f', of which {cached:,} are cached' * bool(cached)}. That is impossible.",
                "Correct the table, or have the parts added up with --column tokens=none",
            )
        total = max(total, cached) if total else parts if given is not None and output is not None else 0
        found.append(Usage(total, output, read, written, cost))
    return found


def _ask_about(unread: list[str], columns: Mapping[str, Column]) -> None:
    """Once both reads and writes are known, another such column can only break them down."""
    has_reads = bool(columns.keys() & {*_READS})
    if not (has_reads and "cache_write" in columns):
        raise InputError(
            f"{columns['input_tokens'].path}: {unread[0]!r} looks like cached tokens, which belong in the total.",
            f"Say what it is with --column FIELD={unread[0]}, where FIELD is cache_beside_input, cache_within_input "
            f"or cache_write. If it is none of them, give --column {'cache_write' if has_reads else 'cache_read'}=none",
        )


def _is_beside(columns: Mapping[str, Column], rows: list[list[int | None]], *, must_know: bool) -> bool:
    """Whether cached tokens come on top of the input tokens. The numbers decide if they can, and else the names."""
    cached = [
        (total, given, output or 0, (read or 0) + (written or 0)) for total, given, output, _, read, written in rows
    ]
    counted = [(total, given, output, cache) for total, given, output, cache in cached if cache and given is not None]
    if any(cache > given for _, given, _, cache in counted):
        return True
    if not counted or "cache_within_input" in columns:
        return False
    if any(total and total == given + output + cache for total, given, output, cache in counted):
        return True
    named = columns.get("cache_beside_input") or columns.get("cache_read") or columns["cache_write"]
    # Gateways put Anthropic's names beside OpenAI's `prompt_tokens`, which includes the cache. Older Inspect gave
    # OpenAI's input with the cache in it, and then its total shows that.
    is_clear = "cache_read" not in columns and not plain(columns["input_tokens"].name).startswith("prompt")
    if named.is_chosen and "cache_beside_input" in columns:
        return True
    if is_clear and (must_know or not plain(named.name).startswith("inputtokenscache")):
        return True
    if must_know:
        raise InputError(
            f"{named.path}: {named.name} could be part of {columns['input_tokens'].name}, or come on top of it.",
            f"Say which, with --column cache_within_input={named.name} or --column cache_beside_input={named.name}",
        )
    return False
