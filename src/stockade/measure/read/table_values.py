"""Numbers, scores and dates from a table's columns. What one cell leaves open, the rest of its column may settle."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import TypeVar

from stockade.errors import InputError
from stockade.measure.read.reading import plain_text, score_number

_EMPTY = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "–", "—", "unknown"}  # noqa: RUF001
_GROUPED = re.compile(r"([1-9]\d{0,2}([,.'’\s_])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?")  # noqa: RUF001
_DECIMAL = re.compile(r"\d*([.,])\d+")
_DATE_FORMS = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b %d, %Y",
    "%B %d, %Y",
)
_EITHER_ORDER = re.compile(r"(\d\d?)[/-](\d\d?)[/-](\d\d|\d{4})")
_SERIAL_ZERO, _SERIALS = date(1899, 12, 30), range(36526, 73051)  # a spreadsheet's days, for the years 2000 to 2099

Value = TypeVar("Value")


@dataclass(frozen=True)
class Column:
    path: Path
    name: str
    places: Sequence[str]
    cells: Sequence[object]
    is_chosen: bool = False  # the user named it

    def names(self) -> list[str]:
        """Only a blank is missing here: "None" and "NA" could be the name of a task or a model."""
        return ["" if cell is None or cell != cell else plain_text(cell) for cell in self.cells]

    def texts(self) -> list[str]:
        return ["" if text.lower() in _EMPTY else text for text in self.names()]

    def read(self, convert: Callable[[str], Value]) -> list[Value | None]:
        """`convert` refuses a cell with a ValueError that says what was expected."""
        texts = self.texts()
        values: dict[str, Value] = {}
        for text in filter(None, dict.fromkeys(texts)):
            try:
                values[text] = convert(text)
            except ValueError as error:
                raise InputError(
                    f"{self.path}, {self.places[texts.index(text)]}: {self.name} is {text!r:.60}, "
                    f"which is not {error}.",
                    "Correct the cell, or name another column with --column FIELD=NAME.",
                ) from None
        return [values.get(text) for text in texts]

    def numbers(self, *, whole: bool = False) -> list[float | None]:
        """`whole` is for counts, where three digits after a mark are thousands unless the column shows otherwise."""
        texts = {text.strip("$ \xa0") for text in self.texts()}
        decimal = {found[1] for text in texts if (found := _DECIMAL.fullmatch(text)) and not _GROUPED.fullmatch(text)}
        if not any(isinstance(cell, str) for cell in self.cells):
            decimal = {"."}
        only_zeros = all(text.endswith(".000") for text in texts if "." in text)

        def convert(text: str) -> float:
            text = text.strip("$ \xa0")
            if grouped := _GROUPED.fullmatch(text):
                mark = grouped[2]
                either = mark in ".," and text.count(mark) == 1 and not grouped[3]
                if either and not decimal and (only_zeros and mark == "." if whole else mark == ","):
                    raise ValueError("clear: write it with no thousands separator")
                if not either or (mark not in decimal and (whole or decimal)):
                    text = f"{grouped[1].replace(mark, '')}.{grouped[3] or 0}"
            with suppress(ValueError):
                if 0 <= (number := float(text.replace(",", "."))) < 1e18:
                    return number
            raise ValueError("a number of zero or more")

        return self.read(convert)

    def scores(self) -> list[float | None]:
        def convert(text: str) -> float | None:
            text = text.replace(",", ".")
            try:
                return float(text[:-1]) / 100 if text.endswith("%") else score_number(text)
            except ValueError:
                raise ValueError("a number, true or false") from None

        return self.read(convert)

    def dates(self) -> list[date | None]:
        days = {text: re.sub(r"[T ]\d{1,2}:\d\d.*", "", text) for text in set(self.texts())}
        split = [found for day in days.values() if (found := _EITHER_ORDER.fullmatch(day))]
        day_first, month_first = (any(int(found[place]) > 12 for found in split) for place in (1, 2))

        def convert(text: str) -> date:
            with suppress(ValueError, OverflowError):
                if found := _EITHER_ORDER.fullmatch(days[text]):
                    first, second, year = map(int, found.groups())
                    if day_first != month_first or first == second or max(first, second) > 12:
                        month, day = (
                            (second, first) if first > 12 >= second or day_first > month_first else (first, second)
                        )
                        return date(year + 2000 * (year < 100), month, day)
                elif (serial := math.floor(float(text.replace(",", ".")))) in _SERIALS:
                    return _SERIAL_ZERO + timedelta(serial)
            for form in _DATE_FORMS:
                with suppress(ValueError):
                    return datetime.strptime(days[text], form).date()
            raise ValueError("clearly one date: write it as 2026-01-31")

        return self.read(convert)
