"""Finds the row of totals that a spreadsheet puts under its runs."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from stockade.errors import InputError
from stockade.measure.read.table_tokens import TOKEN_FIELDS
from stockade.measure.read.table_values import Column

_LABEL = re.compile(r"(grand |sub-? ?)?(totals?|sum|summe|gesamt\w*|average|avg|mean|overall)\W*", re.IGNORECASE)


def totals_rows(taken: Mapping[str, Sequence[Column]], columns: Mapping[str, Column]) -> set[int]:
    """A task may well be called "sum", so the word alone is not enough: a name is blank, or the numbers add up."""
    task = taken["task"][0]
    names = [taken[field][0].names() for field in ("task", "model", "benchmark") if field in taken]
    first = next(iter(columns.values())).names()
    labelled = {row for column in (first, *names) for row, text in enumerate(column) if _LABEL.fullmatch(text)}
    found = {row for row in labelled if not all(column[row] for column in names)}
    last = max((row for row in range(len(first)) if row not in found), default=None)
    if last is not None and (last in labelled or not any(column[last] for column in names)):
        if _adds_up(taken, last, found):
            found.add(last)
        elif "total" in names[0][last].lower() and last in labelled and names[0].count(names[0][last]) == 1:
            raise InputError(
                f"{task.path}, {task.places[last]}: {names[0][last]!r} could be a task or a row of totals.",
                "Remove the row or, if it is a run, move it up.",
            )
    return found


def _adds_up(taken: Mapping[str, Sequence[Column]], row: int, passed_over: set[int]) -> bool:
    for field in (field for field in TOKEN_FIELDS if field in taken):
        with suppress(InputError):
            numbers = taken[field][0].numbers(whole=True)
            others = [each for at, each in enumerate(numbers) if each and at != row and at not in passed_over]
            if len(others) > 1 and math.isclose(numbers[row] or 0, math.fsum(others)):
                return True
    return False
