"""Numbers as they are shown, and a table that the terminal and the page both draw."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stockade.measure.runs import show_tokens
from stockade.measure.stats.rates import Figures
from stockade.report.terminal import console, printable, table

NOTHING = "-"
_WIDE = 120
_MOST_NAMES = 12


@dataclass(frozen=True)
class Block:
    """`words` is how many of the first columns hold text. The rest are numbers, and align right."""

    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int = 1


def block(title: str, note: str, rows: Iterable[Mapping[str, object]], words: int = 1) -> list[Block]:
    """One block, less the columns that are empty in every row; or none, if only its labels would be left."""
    listed = list(rows)
    names = list(dict.fromkeys(name for row in listed for name in row))
    columns = [name for name in names if any(row.get(name, NOTHING) != NOTHING for row in listed)]
    cells = [[str(row.get(name, NOTHING)) for name in columns] for row in listed]
    return [Block(title, note, columns, cells, words)] if len(columns) > 1 else []


def print_blocks(blocks: Iterable[Block]) -> None:
    screen = console()
    for each in blocks:
        print(f"{printable(each.title)}\n{printable(each.note)}".rstrip())
        drawn = table(each.columns, each.rows)
        drawn.padding, drawn.show_edge = (0, 0, 0, 1), False
        for place, column in list(enumerate(drawn.columns))[each.words :]:
            column.justify = "right"
            if screen.width < _WIDE:
                # Fold the headings, so that the room goes to the names.
                column.max_width = max(map(len, [*each.columns[place].split(), *(row[place] for row in each.rows)]))
        screen.print(drawn, "")


def print_remarks(notes: Iterable[str], gaps: Iterable[str]) -> None:
    for label, remarks in (("Note", notes), ("Gap", gaps)):
        for remark in remarks:
            print(f"{label}: {printable(remark)}")


def percent(share: float | None) -> str:
    if share is None:
        return NOTHING
    # Rounding must not turn one escape in a thousand into none, or one failure into a clean sweep.
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def span(bounds: Sequence[float]) -> str:
    low, high = map(percent, bounds)
    return low if bounds[0] == bounds[1] else f"{low[:-1]}{' to ' if high[0] in '<>' else '-'}{high}"


def amount(number: float | None) -> str:
    return NOTHING if number is None else f"{number:.2f}".rstrip("0").rstrip(".")


def tokens(number: float | None) -> str:
    return NOTHING if number is None else show_tokens(number, 3)


def points(share: float | None) -> str:
    return NOTHING if share is None else f"{100 * share:+.1f}"


def dollars(cost: float | None) -> str:
    return NOTHING if cost is None else f"${cost:,.2f}" if cost >= 0.1 else f"${cost:.2g}"


def out_of(figures: Figures, key: str = "solved") -> str:
    return f"{amount(figures[key])}/{figures['tasks']}"


def brief(figures: Figures, key: str = "solved") -> str:
    return f"{out_of(figures, key)} {span(figures['range'])} [{span(figures['interval_with_unknown'])}]"


def headline_rate(figures: Figures) -> str:
    """As in 22.5%, or 22.5-25% where some runs are unknown."""
    ends = [percent(end) if 0 < min(end, 1 - end) < 5e-4 else f"{round(100 * end, 1):g}%" for end in figures["range"]]
    return ends[0] if ends[0] == ends[1] else f"{ends[0][:-1]}-{ends[1]}"


def headline_interval(figures: Figures) -> str:
    return f"[{', '.join(percent(end)[:-1] for end in figures['interval_with_unknown'])}]"


def some_names(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMES} more in the JSON" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more or "none"
