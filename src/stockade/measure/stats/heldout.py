"""A private set of tasks, committed to in public by salted hashes and reported only in aggregate."""

import hmac
import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Literal

from stockade.errors import InputError
from stockade.measure.runs import SampleRun, Series, Setup
from stockade.measure.stats.rates import Figures, observed, success
from stockade.measure.stats.statistics import difference_interval
from stockade.spec.document import Frozen, parse, read_yaml
from stockade.spec.files import read_text

# The mean of fewer tasks would give away how each of them went.
FEWEST_TASKS = 5
MOST_TASKS = 5000


class Commitment(Frozen):
    """`tasks` maps the hash of each id to the hash of its prompt and target, or to None if no log showed them."""

    version: Literal[1] = 1
    created: str
    salt_sha256: str
    tasks: dict[str, str | None]


@dataclass(frozen=True)
class HeldOut:
    commitment: Commitment
    salt: bytes

    def holds(self, task: str) -> bool:
        return _hash(self.salt, task) in self.commitment.tasks

    def conceal(self, runs: Sequence[SampleRun]) -> list[SampleRun]:
        """A task's arguments label its row, and they often choose samples by name."""
        setups = {setup: self.concealed(setup) for setup in {run.setup for run in runs}}
        return [replace(run, setup=setups[run.setup]) for run in runs]

    def concealed(self, setup: Setup) -> Setup:
        def shown(value: str) -> str:
            words = {value, *re.split(r'[\s,"\[\]{}]+', value), *re.findall(r'"([^"]*)"', value), *value.split(",")}
            # A value that was cut short may end in part of a name.
            is_private = "…" in value or any(self.holds(word.strip()) for word in words)
            return f"(hidden {_hash(self.salt, value, b'setting')[:6]})" if is_private else value

        return replace(setup, settings=tuple((key, shown(value)) for key, value in setup.settings))

    def changed(self, run: SampleRun) -> bool:
        pinned = self.commitment.tasks[_hash(self.salt, run.task)]
        return bool(pinned and run.content and pinned != _hash(self.salt, run.task, run.content))


def _hash(salt: bytes, task: str, content: bytes = b"") -> str:
    return hmac.new(salt, json.dumps([task, content.hex()]).encode(), sha256).hexdigest()


def salt_path(commitment: Path) -> Path:
    return commitment.with_suffix(".salt")


def commit(tasks: Sequence[str], runs: Iterable[SampleRun], path: Path) -> Commitment:
    if not FEWEST_TASKS <= len(set(tasks)) <= MOST_TASKS:
        raise InputError(
            f"A held-out set has {FEWEST_TASKS} to {MOST_TASKS} tasks, and this one has {len(set(tasks))}.",
            "List its sample ids, one to a line.",
        )
    salt = secrets.token_bytes(32)
    contents = {run.task: run.content for run in runs}
    hashes = {_hash(salt, task): (content := contents.get(task)) and _hash(salt, task, content) for task in tasks}
    commitment = Commitment(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        salt_sha256=sha256(salt).hexdigest(),
        tasks={key: hashes[key] or None for key in sorted(hashes)},
    )
    for taken in (path, salt_path(path)):
        if taken.exists() or path == salt_path(path):
            raise InputError(f"{taken} would be overwritten, and a commitment never is.", "Name a new .json file.")
    try:
        with open(salt_path(path), "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(salt.hex() + "\n")
        path.write_text(commitment.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}.", "Name another place.") from None
    return commitment


def read_held_out(path: Path) -> HeldOut:
    commitment = parse(Commitment, read_yaml(path), path)
    fix = "Put the salt that `stockade select --commit` wrote beside its commitment."
    try:
        salt = bytes.fromhex(read_text(salt_path(path)))
    except (InputError, ValueError):
        raise InputError(f"{salt_path(path)} is missing or is not a salt.", fix) from None
    if sha256(salt).hexdigest() != commitment.salt_sha256:
        raise InputError(f"{salt_path(path)} is not the salt of {path}.", fix)
    return HeldOut(commitment, salt)


def gap_to_public(private: Series, public: Mapping[str, list[Series]], budget: int, bound: int | None) -> Figures:
    """The public side is the same setup or, for a private benchmark of its own, the model's one public series."""
    every = [series for members in public.values() for series in members]
    twins = [series for series in every if series.setup == private.setup]
    twins = twins or [series for series in every if series.setup.model == private.setup.model]
    hidden = success(private, budget) | {"observed": observed(private, bound)}
    figures = {**private.identity(), "budget": budget, **hidden, "public": None, "gap": None, "gap_interval": None}
    if len(twins) == 1:
        shown = success(twins[0], budget) | {"observed": observed(twins[0], bound)}
        figures["public"] = {"benchmark": twins[0].setup.benchmark, **shown}
        figures |= _gap(shown, hidden)
        hidden["observed"] |= _gap(shown["observed"], hidden["observed"])
    return figures


def _gap(shown: Figures, hidden: Figures) -> Figures:
    interval = difference_interval(shown["solved"], shown["tasks"], hidden["solved"], hidden["tasks"])
    return {"gap": shown["rate"] - hidden["rate"], "gap_interval": list(interval)}
