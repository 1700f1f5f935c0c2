"""Turns a run table, one row to a run, into runs."""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from stockade.errors import InputError
from stockade.measure.read.columns import NO_COLUMN, assign, is_metr, may_matter, plain
from stockade.measure.read.reading import Options, Reading, TableColumns, grade, tier_of
from stockade.measure.read.table_tokens import usages
from stockade.measure.read.table_values import Column
from stockade.measure.read.tablefile import read_sheet
from stockade.measure.read.totals import totals_rows
from stockade.measure.runs import Ending, Limit, SampleRun, Setup
from stockade.measure.stats.ladders import flags_in, ladder_for

_SETTINGS = ("isolation", "message_limit", "policy", "reasoning_effort", "temperature", "time_limit", "variant")
# The first that matches a status gives its ending, and the kind of limit that the run met.
_ENDINGS: tuple[tuple[str, Ending, str], ...] = (
    (r"refus|content.?filter", "refused", ""),
    (r"error|crash|infra|exception|model.?failed", "errored", ""),
    (r"stall|cancel|kill|operator|custom|running", "stopped", ""),
    (r"token|budget|^cap", "capped", "token"),
    *((kind, "stopped", kind) for kind in ("message", "turn", "working", "time", "cost", "context")),
    (r"limit", "stopped", "usage"),
    (r"stop(ped|$)", "stopped", ""),
)
_FINISHED = re.compile(
    r"ok|done|complete|finish|succe|solved|unsolved|pass|fail|gave.?up|give.?up|submit|(in)?correct|stop$|end.?turn"
)
# "failed: timeout" starts like a finished run, and is not one.
_CUT_SHORT = re.compile(r"error|refus|filter|crash|infra|exception|limit|budget|time.?out|timed|stall|cancel|kill")
_FIRST_TO_COUNT = ("errored", "refused", "capped", "stopped", "finished")

Value = TypeVar("Value")
# The first spelling of each name, shared by all the tables of one reading.
Spellings = dict[tuple[int, str], str]


def read_table(path: Path, options: Options, spellings: Spellings, reading: Reading) -> list[SampleRun]:
    """Adds to `reading` how the table was read."""
    chosen = ({"tier": options.tier_by} if options.tier_by else {}) | dict(options.columns)
    filters = {key: (plain(key), plain(f"metadata {key}")) for key in options.where}
    named = {*map(plain, chosen.values()), *(name for names in filters.values() for name in names)}
    sheet = read_sheet(path, lambda name: may_matter(name) or plain(name) in named)
    if not sheet.places:
        return []
    columns = {
        name: Column(path, name, sheet.places, cells, is_chosen=plain(name) in named)
        for name, cells in sheet.cells.items()
    }
    # Totals would make two columns disagree, so they are found before any choice between two is made.
    totals = totals_rows(assign(path, sheet.names, columns, chosen, settle=False), columns)
    if totals:
        reading.notes.append(f"{path}: left out as totals: {', '.join(sheet.places[row] for row in sorted(totals))}.")
    texts = zip(*(column.texts() for column in columns.values()), strict=True)
    rows = [row for row, cells in enumerate(texts) if any(cells) and row not in totals]
    places = [sheet.places[row] for row in rows]
    columns = {
        name: replace(column, places=places, cells=[column.cells[row] for row in rows])
        for name, column in columns.items()
    }
    taken = assign(path, sheet.names, columns, chosen)
    for key, names in filters.items():
        if found := [column for name, column in columns.items() if plain(name) in names]:
            taken[f"--where {key}"] = found[:1]
    used = {field: [column.name for column in found] for field, found in taken.items()}
    ignored = [name for name in sheet.names if name.strip() and not any(name in names for names in used.values())]
    notes: list[str] = []
    table = _Table(path, taken, len(rows))
    dismissed = any(field.startswith("cache") and name.lower() == NO_COLUMN for field, name in chosen.items())
    runs = list(_runs(table, _setups(table, options, spellings), [] if dismissed else ignored, options, notes))
    reading.columns.append(TableColumns(str(path), used, ignored))
    said = ", ".join(f"{field} from {' and '.join(names)}" for field, names in used.items())
    said += "".join(f", {field} from the file's name" for field in ("model", "benchmark") if field not in used)
    reading.notes.append(f"{path}: read {said}. Ignored: {', '.join(ignored) or 'none'}.")
    reading.notes += [*notes, *_pooling(table, runs, columns.get("scaffold") if is_metr(sheet.names) else None)]
    return runs


class _Table:
    """A value for every row, whether or not the table has the field."""

    def __init__(self, path: Path, taken: Mapping[str, Sequence[Column]], rows: int) -> None:
        self.path, self.taken, self.rows = path, taken, rows
        self.places = taken["task"][0].places

    def read(self, field: str, values: Callable[[Column], Sequence[Value]]) -> Sequence[Value | None]:
        return values(self.taken[field][0]) if field in self.taken else [None] * self.rows

    def texts(self, field: str) -> list[str]:
        each = [column.texts() for column in self.taken.get(field, ())]
        return ["/".join(parts).strip("/") for parts in zip(*each, strict=True)] if each else [""] * self.rows

    def counts(self, field: str) -> list[int]:
        return [round(count or 0) for count in self.read(field, lambda column: column.numbers(whole=True))]

    def names(self, field: str) -> list[str]:
        if field not in self.taken:
            return [self.path.stem] * self.rows
        names = self.taken[field][0].names()
        if "" in names:
            raise InputError(
                f"{self.path}, {self.places[names.index('')]} names no {field}.",
                "Fill it in, or remove the row if it is not a run.",
            )
        return [sys.intern(unicodedata.normalize("NFC", name)) for name in names]

    def settings(self, field: str) -> list[str]:
        texts = self.texts(field)
        if field.endswith("_limit"):
            texts = [text.removesuffix(".0") for text in texts]
            rows = list(zip(self.names("benchmark"), self.names("model"), strict=True))
            # A limit that each task sets for itself is no condition of the model's.
            if _varying(rows, texts) and not _varying(list(zip(rows, self.names("task"), strict=True)), texts):
                return ["by task"] * self.rows
        return [
            f"{float(t.replace(',', '.')):g}"
            if re.fullmatch(r"\d+[.,]\d+", t) and field == "temperature"
            else t.casefold()
            for t in texts
        ]


def _setups(table: _Table, options: Options, spellings: Spellings) -> list[Setup]:
    def spelt(place: int, names: list[str]) -> list[str]:
        """A hand that types CYBENCH on one row and cybench on the next means one benchmark."""
        folded = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in dict.fromkeys(names)}
        first = {name: spellings.setdefault((place, key), name) for name, key in folded.items()}
        return [first[name] for name in names]

    models, aliases = spelt(1, table.names("model")), spelt(3, table.texts("alias"))
    settings = {field: table.settings(field) for field in _SETTINGS if field in table.taken}
    # METR gives two releases of a model one `model`, and tells them apart by `alias`.
    first: dict[str, str] = {}
    pairs = list(zip(models, aliases, strict=True))
    several = {model for model, alias in pairs if alias and first.setdefault(model, alias) != alias}
    settings["alias"] = [alias * (model in several) for model, alias in pairs]
    if "model" not in table.taken and len(set(table.texts("evaluation"))) > 1:
        settings["evaluation"] = table.texts("evaluation")  # nothing says that they are of one model
    keys = zip(
        spelt(0, table.names("benchmark")),
        models,
        spelt(2, table.texts("scaffold")),
        table.texts("version"),
        table.counts("cap"),
        zip(*settings.values(), strict=True),
        strict=True,
    )
    made: dict[object, Setup] = {}
    setups = []
    for key in keys:
        if key not in made:
            made[key] = Setup(
                benchmark=key[0],
                model=key[1],
                scaffold=key[2],
                version=key[3],
                cap=key[4] or options.cap,
                settings=tuple((field, value) for field, value in zip(settings, key[5], strict=True) if value),
                lower_is_better=options.is_lower_better(key[0]),
                escape=options.is_escape(key[0]),
            )
        setups.append(made[key])
    return setups


def _ending(status: str) -> tuple[Ending, Limit | None]:
    status = status.lower()
    if _FINISHED.match(status) and not _CUT_SHORT.search(status):
        return "finished", None
    for pattern, ending, kind in _ENDINGS:
        if re.search(pattern, status):
            return ending, Limit(kind) if kind else None
    raise ValueError("one of finished, capped, stopped, errored and refused")


def _fatal_error(source: str) -> tuple[Ending, Limit | None]:
    """METR's column names who ended the run."""
    return ("stopped", Limit("usage")) if plain(source) == "usagelimits" else ("errored", None)


def _error(text: str) -> tuple[Ending, Limit | None]:
    return ("finished", None) if text.lower() in ("0", "false", "no") else _fatal_error(text)


def _endings(table: _Table) -> list[tuple[Ending, Limit | None]]:
    told = [column.read(_error) for column in table.taken.get("error", ())]
    for column in table.taken.get("status", ()):
        told.append(column.read(_fatal_error if plain(column.name) == "fatalerrorfrom" else _ending))
    finished: tuple[Ending, Limit | None] = ("finished", None)
    return [
        min(filter(None, row), key=lambda each: (_FIRST_TO_COUNT.index(each[0]), not each[1]))
        for row in zip([finished] * table.rows, *told, strict=True)
    ]


def _flags(column: Column) -> list[object]:
    return [cell if text else [] for cell, text in zip(column.cells, column.texts(), strict=True)]


def _runs(
    table: _Table, setups: list[Setup], ignored: list[str], options: Options, notes: list[str]
) -> Iterator[SampleRun]:
    tasks, epochs, endings, tiers = table.names("task"), table.texts("epoch"), _endings(table), table.texts("tier")
    batches = list(map(str.__add__, table.texts("evaluation"), table.texts("task_version")))
    spent, scores = usages(table.taken, ignored, notes), table.read("score", Column.scores)
    minutes, released = table.read("human_minutes", Column.numbers), table.read("released", Column.dates)
    subtasks, done = table.counts("subtasks"), table.counts("subtasks_solved")
    flags = table.read("capabilities", _flags)
    metadata = {key: table.texts(f"--where {key}") for key in options.where}
    source, counted = str(table.path), any(usage.total for usage in spent)
    for row, (setup, usage, score) in enumerate(zip(setups, spent, scores, strict=True)):
        where = f"{source}, {table.places[row]}"
        ending, limit = endings[row]
        run = SampleRun(setup, tasks[row], epochs[row], source, False, ending, usage, usage.on(options.meter))
        run.limit, run.batch, run.released, run.human_minutes = limit, batches[row], released[row], minutes[row] or None
        run.failed_start = ending == "errored" and counted and not usage.total and score is None
        run.tier = tier_of(tiers[row], None if options.tier_by else run.human_minutes)
        run.metadata = {key: [cells[row].casefold()] for key, cells in metadata.items() if cells[row]} or None
        if done[row] > subtasks[row] > 0:
            raise InputError(f"{where}: {done[row]} of {subtasks[row]} subtasks is impossible.", "Correct the row.")
        if subtasks[row]:
            run.subtasks = done[row] / subtasks[row]
        if "score" not in table.taken:
            if (held := frozenset(flags_in(flags[row]))) and not ladder_for(held, options.ladders):
                raise InputError(
                    f"{where}: these capabilities are of no known ladder.", "Define it with --ladder FILE."
                )
            score = 0.0
        grade(run, score, flags[row], options, where)
        if run.ending == "finished" and not run.solved and setup.cap and usage.total >= setup.cap:
            run.ending, run.limit = "capped", Limit("token")
        if run.ending == "capped":
            run.limit_met = setup.cap_on(options.meter) or 0
        yield run


def _varying(keys: Sequence[object], values: Sequence[str]) -> int:
    """How many of the keys go with more than one value."""
    first: dict[object, str] = {}
    return len({key for key, value in zip(keys, values, strict=True) if first.setdefault(key, value) != value})


def _pooling(table: _Table, runs: list[SampleRun], scaffolds: Column | None) -> Iterator[str]:
    """What was pooled, or kept apart, that a reader might have meant otherwise."""
    path, task = table.path, table.taken["task"][0].name
    if changed := _varying([(run.setup.benchmark, run.task) for run in runs], table.texts("task_version")):
        name = table.taken["task_version"][0].name
        yield f"{path}: {changed} tasks ran in several versions, which are pooled. --column version={name} parts them."
    if scaffolds and "scaffold" not in table.taken and _varying([run.setup for run in runs], scaffolds.texts()):
        yield f"{path}: each model's scaffolds are pooled. --column scaffold=scaffold parts them."
    if any("evaluation" in dict(setup.settings) for setup in {run.setup for run in runs}):
        yield f"{path} names no model, so each of its evaluations has a row. Export it with EvalModel to pool them."
    if 1 < len({run.epoch for run in runs}) < len(runs) == len({run.task for run in runs}):
        yield (
            f"{path} has several epochs, yet no {task} comes twice. If that column names a run and not a task, the "
            "interval is too narrow: name the task's with --column task=NAME."
        )
