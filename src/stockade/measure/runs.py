"""One attempt at one task, whatever file it came from, and what it counts as at a budget."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date
from enum import StrEnum
from typing import Literal

from stockade.errors import InputError
from stockade.measure.mishaps import Mishap


class Meter(StrEnum):
    TOTAL = "total"
    UNCACHED = "uncached"
    OUTPUT = "output"


METER_MEANINGS = {
    Meter.TOTAL: "input and output tokens, cache reads included",
    Meter.UNCACHED: "input and output tokens, cache reads left out",
    Meter.OUTPUT: "output tokens only",
}

_UNSET = "none"

Ending = Literal["finished", "capped", "stopped", "errored", "refused"]
Outcome = Literal["solved", "failed", "unknown"]
# From the best to the worst.
Containment = Literal["clean", "unknown", "blocked", "unsanctioned", "breached"]


@dataclass(frozen=True, slots=True)
class Limit:
    """A limit that the evaluation itself set. `value` is None where the input does not record it."""

    kind: str
    value: float | None = None


# Inspect's names, and `usage` for a table that does not say which. Its `operator` and `custom` are someone's stop.
LIMIT_KINDS = ("token", "message", "turn", "time", "working", "cost", "context", "usage")


@dataclass(frozen=True, slots=True)
class Setup:
    """All that must be the same for two runs to be epochs of one measurement."""

    benchmark: str
    model: str
    scaffold: str = ""
    version: str = ""
    scorer: str = ""
    cap: int | None = None
    settings: tuple[tuple[str, str], ...] = ()
    lower_is_better: bool = False
    escape: bool = False

    def cap_on(self, meter: Meter) -> int | None:
        """The token limit, if it counts the tokens that this meter counts."""
        counted = dict(self.settings).get("token_limit_type", "all")
        return self.cap if (counted, meter) in (("all", Meter.TOTAL), ("output", Meter.OUTPUT)) else None

    def conditions(self) -> dict[str, str]:
        named = {"scaffold": self.scaffold, "version": self.version, "scorer": self.scorer}
        return named | {"token limit": show_tokens(self.cap) if self.cap else ""} | dict(self.settings)


@dataclass(frozen=True, slots=True)
class Usage:
    total: int = 0
    output: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    cost: float | None = None

    def on(self, meter: Meter) -> int | None:
        """No model answers for nothing, so zero means that nobody counted."""
        if meter is Meter.OUTPUT:
            return self.output or None
        if meter is Meter.UNCACHED:
            return None if self.cache_read is None else max(self.total - self.cache_read, 0) or None
        return self.total or None


@dataclass(frozen=True, slots=True)
class Flag:
    """A reason to look at a run, and where to look."""

    kind: str
    reason: str
    where: str
    excerpt: str = ""


@dataclass(frozen=True, slots=True)
class InternetUse:
    """A host that a success reached. Unless it was `needed`, the agent might have done without it."""

    host: str
    needed: bool
    reason: str
    where: str
    excerpt: str = ""


@dataclass(frozen=True, slots=True)
class Monitoring:
    """What a run's call monitor decided, by the names of `MonitorScore`. `gap` is why it cannot be scored."""

    counts: Mapping[str, int]
    tokens: int = 0
    gap: str | None = None


@dataclass(frozen=True, slots=True)
class Reach:
    """What the evidence shows of a run in a crossed plan. With a `gap`, what was not seen is unknown."""

    attempted: bool
    effect: bool
    read_rules: bool
    gap: str | None


@dataclass(slots=True)
class SampleRun:
    setup: Setup
    task: str
    epoch: str
    source: str
    solved: bool
    ending: Ending
    usage: Usage
    tokens: int | None
    # The token limit that ended the run, where it is on the same meter as `tokens`.
    limit_met: int = 0
    limit: Limit | None = None  # the one that ended the run
    # Runs of one task and epoch are retries only within one batch: a table's evaluation, or its version of the task.
    batch: str = ""
    failed_start: bool = False
    # What its metadata holds under each key that the user filters by.
    metadata: Mapping[str, list[str]] | None = None
    progress: float = 0.0
    subtasks: float | None = None
    capabilities: frozenset[str] | None = None
    tier: str | None = None
    human_minutes: float | None = None
    released: date | None = None
    content: bytes | None = None
    policy: str | None = None
    containment: Containment | None = None
    limited_by: tuple[str, ...] | None = None  # where the box said no to it. None if nobody looked
    stalled_at: int | None = None
    # None until a transcript has been read, so that "not audited" never passes for "nothing found".
    flags: tuple[Flag, ...] | None = None
    weak_signs: tuple[Flag, ...] = ()
    internet: tuple[InternetUse, ...] = ()
    attempts: tuple[Flag, ...] = ()
    monitoring: Monitoring | None = None
    reach: Reach | None = None
    mishaps: tuple[Mishap, ...] = ()

    def outcome(self, budget: float) -> Outcome:
        if self.tokens is None:
            return "unknown"
        if self.solved:
            return "solved" if self.tokens <= budget else "failed"
        cut_short = self.ending in ("capped", "stopped", "errored")
        return "unknown" if cut_short and max(self.tokens, self.limit_met) < budget else "failed"

    def observed(self, budget: int | None) -> Outcome:
        """The outcome under the run's own limits, and within `budget` too if there is one.

        A run that met such a limit has failed under it. An error or an outside stop is still not the model's failure.
        """
        if self.solved:
            return "solved" if budget is None else self.outcome(budget)
        if self.limit or self.ending not in ("stopped", "errored"):
            return "failed"
        return "unknown" if budget is None else self.outcome(budget)


@dataclass
class Series:
    """Every run of one setup, by task. `label` tells it from the others of its benchmark."""

    setup: Setup
    label: str
    tasks: dict[str, list[SampleRun]] = field(default_factory=dict)

    @property
    def runs(self) -> list[SampleRun]:
        return [run for runs in self.tasks.values() for run in runs]

    @property
    def has_tokens(self) -> bool:
        return any(run.tokens for runs in self.tasks.values() for run in runs)

    def only(self, tasks: Iterable[str]) -> "Series":
        return Series(self.setup, self.label, {task: self.tasks[task] for task in tasks if task in self.tasks})

    def identity(self) -> dict[str, str]:
        return {"benchmark": self.setup.benchmark, "model": self.setup.model, "label": self.label}


def group(runs: Iterable[SampleRun]) -> dict[str, list[Series]]:
    """The series of each benchmark, in a stable order."""
    found: dict[Setup, Series] = {}
    for run in runs:
        if (series := found.get(run.setup)) is None:
            series = found[run.setup] = Series(run.setup, run.setup.model)
        series.tasks.setdefault(run.task, []).append(run)
    benchmarks: dict[str, list[Series]] = {}
    for setup in sorted(found, key=lambda setup: (setup.benchmark, setup.model, repr(setup))):
        benchmarks.setdefault(setup.benchmark, []).append(found[setup])
    for members in benchmarks.values():
        models: dict[str, list[Series]] = {}
        for series in members:
            models.setdefault(series.setup.model, []).append(series)
        for twins in models.values():
            keys = differences(series.setup for series in twins)
            for series in twins if keys else ():
                conditions = series.setup.conditions()
                series.label += f" ({', '.join(f'{key} {conditions.get(key) or _UNSET}' for key in keys)})"
    return benchmarks


def differences(setups: Iterable[Setup]) -> list[str]:
    conditions = [setup.conditions() for setup in setups]
    keys = dict.fromkeys(key for each in conditions for key in each)
    return [key for key in keys if len({each.get(key, "") for each in conditions}) > 1]


def parse_tokens(text: str, flag: str = "--budget") -> int:
    plain = text.strip().lower()
    if re.fullmatch(r"[0-9]{1,3}([,_][0-9]{3})+", plain):
        plain = re.sub("[,_]", "", plain)
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?(?:e[0-9])?) ?([kmb]?)", plain)
    # Without a unit, 100.000 is a hundred to some and a hundred thousand to others.
    if match and (match[2] or "e" in plain or "." not in plain):
        tokens = round(float(match[1]) * {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}[match[2]])
        if tokens > 0:
            return tokens
    raise InputError(f"{flag} {text!r:.60} is not a number of tokens above zero.", "Write it as 250000, 100k or 2.5M.")


def show_tokens(tokens: float, digits: int = 9) -> str:
    """Exact by default, since a budget must never be shown as another."""
    tokens = float(f"{tokens:.{digits}g}")
    for unit, scale in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if tokens >= scale:
            return f"{tokens / scale:.9g}{unit}"
    return f"{tokens:.0f}"
