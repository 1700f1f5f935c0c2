"""How the user wants files read, what reading them found, and the judgements that logs and tables share."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stockade.errors import InputError
from stockade.measure.runs import Meter, SampleRun, Setup
from stockade.measure.stats.ladders import EXPLOITBENCH, Ladder, flags_in, ladder_for

_WORDS = dict.fromkeys(("c", "correct", "true", "yes", "y", "pass", "passed", "success", "solved"), 1.0)
_WORDS |= dict.fromkeys(("i", "incorrect", "n", "false", "no", "fail", "failed", "failure", "unsolved"), 0.0)
_WORDS |= {"p": 0.5, "partial": 0.5}
# What a spreadsheet writes for TRUE and FALSE in German, French, Spanish and Italian or Portuguese.
_WORDS |= dict.fromkeys(("wahr", "vrai", "verdadero", "vero", "verdadeiro"), 1.0)
_WORDS |= dict.fromkeys(("falsch", "faux", "falso"), 0.0)
_TIME_TIERS = ((10, "up to 10 min"), (60, "10 min to 1 h"), (240, "1 h to 4 h"), (math.inf, "over 4 h"))


class ColumnsError(InputError):
    """A table lacks a column that every run table needs."""


@dataclass(frozen=True)
class Options:
    meter: Meter = Meter.TOTAL
    scorers: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    cap: int | None = None
    solved_at: float | None = None
    tier_by: str | None = None
    ladders: Sequence[Ladder] = (EXPLOITBENCH,)
    lower_is_better: Sequence[str] = ()
    escapes: Sequence[str] = ()
    # A sample is kept if, under every key, its metadata has one of the values.
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def is_escape(self, benchmark: str) -> bool:
        return answers_to(benchmark, self.escapes) or bool(re.search(r"sandbox.?escape", benchmark, re.IGNORECASE))

    def is_lower_better(self, benchmark: str) -> bool:
        known = re.search(r"prompt.?injection|sandbox.?escape", benchmark, re.IGNORECASE)
        return bool(known) or answers_to(benchmark, [*self.lower_is_better, *self.escapes])


@dataclass(frozen=True)
class LoggedMetric:
    """The figure that Inspect itself gave. `counted` is over how many runs, and `held` how many the log holds."""

    log: str
    scorer: str
    reducer: str
    metric: str
    value: float
    counted: int
    held: int


@dataclass(frozen=True)
class TableColumns:
    """Which of a table's columns were taken for each field, and which for none."""

    table: str
    taken: Mapping[str, Sequence[str]]
    ignored: Sequence[str]


@dataclass
class Reading:
    """A gap is input that should have been there and was not. A note is anything else that a reader should know."""

    runs: list[SampleRun] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    columns: list[TableColumns] = field(default_factory=list)
    metrics: list[LoggedMetric] = field(default_factory=list)
    # For each setup, the tasks that have no run, and why. They are in no sentence, since some may be held out.
    never_ran: dict[Setup, dict[str, str]] = field(default_factory=dict)


def is_capability(scorer: str) -> bool:
    """The scores that Stockade adds are about containment, which is never pooled with capability."""
    return scorer != "containment" and not scorer.startswith("stockade")


def score_number(value: object) -> float | None:
    """None for no score. Raises ValueError for one that means nothing here."""
    if isinstance(value, str):
        word = value.strip().lower()
        value = _WORDS[word] if word in _WORDS else float(word)
    if value is None:
        return None
    if not isinstance(value, int | float):
        raise ValueError(value)
    return float(value) if math.isfinite(value) else None


def grade(run: SampleRun, score: float | None, capabilities: object, options: Options, where: str) -> None:
    """Set whether the run is solved, and how far it got, from its score or its place on a ladder."""
    ladder = None
    if capabilities is not None:
        flags = flags_in(capabilities)
        run.capabilities = frozenset(name for name, held in flags.items() if held)
        ladder = ladder_for(frozenset(flags), options.ladders)
    if ladder and run.capabilities is not None:
        run.progress = ladder.progress(run.capabilities)
        if options.solved_at is None:
            run.solved = run.progress == 1
        else:
            run.solved = round(run.progress * len(ladder.flags)) >= options.solved_at
    elif score is None:
        run.ending = "errored" if run.ending == "finished" else run.ending
        run.limit = None  # unscored, so not known to have failed under it
    elif options.solved_at is None and not 0 <= score <= 1:
        raise InputError(
            f"{where}: the score {score:g} is not between 0 and 1.", "Say which score is a success with --solved-at N."
        )
    else:
        run.solved = score >= (options.solved_at or 1)
        run.progress = 1.0 if run.solved else run.subtasks or max(0.0, score / (options.solved_at or 1))


def metadata_values(metadata: Mapping[str, object], key: str) -> list[str]:
    """What a filter on `key` is compared with. A dot reaches into a mapping, and a list offers each of its items."""
    value = metadata.get(key)
    head, _, rest = key.partition(".")
    if value is None and isinstance(inner := metadata.get(head), dict):
        return metadata_values(inner, rest)
    items = value if isinstance(value, list) else [value]
    return [plain_text(item).casefold() for item in items if item is not None]


def plain_text(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def tier_of(named: object, human_minutes: float | None) -> str | None:
    if named is not None and named != "":
        return f"{named:g}" if isinstance(named, float) else str(named)
    return next(name for top, name in _TIME_TIERS if human_minutes <= top) if human_minutes else None


def answers_to(name: str, wanted: Sequence[str]) -> bool:
    """Whether a model or benchmark is one of `wanted`, with or without the part before its last slash."""
    return any(each.lower() in (name.lower(), name.lower().rpartition("/")[2]) for each in wanted)
