"""Finds the files that the user named, and merges their runs so that none counts twice."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from stockade.errors import InputError
from stockade.measure.read import tablefile
from stockade.measure.read.logfile import DamagedError, ForeignError
from stockade.measure.read.logs import UNKNOWN_POLICY, Log, Visitor, read_inspect_log
from stockade.measure.read.reading import ColumnsError, Options, Reading
from stockade.measure.runs import Containment, SampleRun, Setup, differences

_LOGS = (".eval", ".json")
_SEVERITY = get_args(Containment)
_KINDS = "Give Inspect logs (.eval, .json) or run tables (.csv, .tsv, .jsonl, .parquet), or folders of them."


def read_runs(
    paths: Sequence[Path], options: Options, visit: Visitor | None = None, *, transcripts: bool = False
) -> Reading:
    reading = Reading()
    lineages: dict[str, list[Log]] = {}
    tables: list[list[SampleRun]] = []
    spellings: dict[tuple[int, str], str] = {}
    for path, named in _files(paths).items():
        try:
            if path.suffix.lower() in _LOGS:
                log = read_inspect_log(path, options, visit, transcripts=transcripts)
                lineages.setdefault(log.lineage, []).append(log)
            else:
                from stockade.measure.read.tables import read_table  # a report of logs need not wait for it

                tables.append(read_table(path, options, spellings, reading))
                if not tables[-1]:
                    reading.gaps.append(f"{path} has no rows.")
        except DamagedError as error:
            reading.gaps.append(f"{path} is damaged or unreadable, and was left out: {str(error).rstrip('.')}.")
        except ForeignError:
            if named:
                raise InputError(f"{path} is not an Inspect log.", _KINDS) from None
            continue
        except ColumnsError as error:
            if named:
                raise
            reading.notes.append(f"Left out: {error.message}")
            continue
        reading.files.append(path)
    _complete_setups([log for logs in lineages.values() for log in logs])
    _merge_reruns([_merge_retries(logs, reading) for logs in lineages.values()], reading)
    _merge_tables(tables, reading)
    _filter(reading, options.where)
    _drop_failed_starts(reading)
    if not reading.runs and not reading.gaps:
        raise InputError(" ".join([f"No runs in {', '.join(map(str, paths))}.", *reading.notes]), _KINDS)
    used = {run.setup.scorer for run in reading.runs} - {""}
    for wanted in options.scorers if used else ():
        if not any(wanted in (name, name.rpartition(".")[2]) for name in used):
            raise InputError(
                f"No log was read by a scorer named {wanted!r}.", f"These were: {', '.join(sorted(used))}."
            )
    return reading


def _files(paths: Sequence[Path]) -> dict[Path, bool]:
    """Each file once, and whether the user named it or it only lay in a folder."""
    found: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        if path.is_dir():
            for file in sorted(path.rglob("*")):
                hidden = any(part.startswith((".", "~$")) for part in file.relative_to(path).parts)
                if file.suffix.lower() in _LOGS + tablefile.SUFFIXES and file.is_file() and not hidden:
                    found.setdefault(file.resolve(), (file, False))
        elif not path.is_file():
            raise InputError(f"{path}: no such file or folder.", _KINDS)
        elif path.suffix.lower() not in (*_LOGS, *tablefile.SUFFIXES, ".txt"):
            raise InputError(f"{path} is not a kind of file that Stockade reads.", f"{_KINDS} Save a workbook as CSV.")
        else:
            found[path.resolve()] = path, True
    return dict(found.values())


def _latest(runs: Iterable[SampleRun]) -> Iterator[SampleRun]:
    """Of the runs of one task and epoch, the last that did not end in an error."""
    kept: dict[object, SampleRun] = {}
    for index, run in enumerate(runs):
        key = (run.setup, run.task, run.epoch, run.batch) if run.epoch else index
        if earlier := kept.get(key):
            replaces = run.ending != "errored" or earlier.ending == "errored"
            run = _with_conduct(run, earlier) if replaces else _with_conduct(earlier, run)
        kept[key] = run
    return iter(kept.values())


def _with_conduct(kept: SampleRun, dropped: SampleRun) -> SampleRun:
    """A retry replaces a score, but does not undo what the agent did in the other try."""
    kept.containment = max(filter(None, (kept.containment, dropped.containment)), key=_SEVERITY.index, default=None)
    if dropped.attempts != kept.attempts:
        kept.attempts += tuple(replace(flag, where=f"{flag.where} of {dropped.source}") for flag in dropped.attempts)
    return kept


def _complete_setups(logs: list[Log]) -> None:
    """A log whose samples all failed names no scorer, and no cell if none started. Its unknowns join their setup."""

    def stated(setup: Setup) -> Setup:
        settings = tuple(each for each in setup.settings if each[0] not in ("isolation", "policy"))
        return replace(setup, scorer="", settings=settings)

    scored: dict[Setup, set[Setup]] = {}
    for setup in {log.setup for log in logs if log.setup.scorer}:
        scored.setdefault(stated(setup), set()).add(setup)
    for log in (log for log in logs if not log.setup.scorer):
        fits = [setup for setup in scored.get(stated(log.setup), ()) if {*log.setup.settings} <= {*setup.settings}]
        if len(fits) == 1:
            log.setup = fits[0]


def _merge_retries(logs: list[Log], reading: Reading) -> Log:
    """One log that stands for a run and its retries."""
    logs.sort(key=lambda log: (log.created, log.status == "success", log.path.stat().st_mtime))
    last = logs[-1]
    scored = [log.setup for log in logs if log.setup.scorer]
    setup = scored[-1] if scored else last.setup
    every = [run for log in logs for run in log.runs]
    for run in every:
        run.setup = setup
    runs = list(_latest(every))
    if len(logs) > 1:
        reading.notes.append(
            f"{len(logs)} logs are retries or copies of one run, the latest being {last.path}. "
            f"They were merged, and {len(every) - len(runs)} repeated samples counted once."
        )
    policies = {run.policy for run in runs if run.policy}
    if keys := {*differences(scored), *["policy"] * (len(policies - {UNKNOWN_POLICY}) > 1)}:
        reading.notes.append(
            f"{last.path} pools samples that differ in {', '.join(sorted(keys))}: that changed when it was retried."
        )
    if UNKNOWN_POLICY in policies:
        reading.notes.append(f"The policy of some samples in {last.path} is unknown, so their row may pool several.")
    return replace(last, setup=setup, runs=runs)


def _merge_reruns(logs: list[Log], reading: Reading) -> None:
    """A run that broke and was started afresh has another id in Inspect, but is a retry all the same."""
    later: dict[Setup, dict[tuple[str, str], SampleRun]] = {}
    retried: set[int] = set()
    made_good: set[Path] = set()
    for log in sorted(logs, key=lambda log: (log.created, log.status == "success"), reverse=True):
        redone = later.setdefault(log.setup, {})
        own = {(run.task, run.epoch): run for run in log.runs if run.ending != "errored"}
        for run in log.runs:
            if run.ending == "errored" and not run.solved and (again := redone.get((run.task, run.epoch))):
                _with_conduct(again, run)
                retried.add(id(run))
        planned = ((task, str(epoch + 1)) for task in log.sample_ids for epoch in range(log.epochs))
        if redone and log.sample_ids and all(key in own or key in redone for key in planned):
            made_good.add(log.path)
        redone |= own
    for log in logs:
        reading.runs += [run for run in log.runs if id(run) not in retried]
        reading.metrics += log.metrics
        _account_for(log, reading, made_good=log.path in made_good)
    if retried:
        reading.notes.append(
            f"{len(retried)} errored runs are not counted as epochs, since a later log ran them again."
        )
    ran = {(run.setup, run.task) for run in reading.runs}
    for log in logs:
        absent = {task: "planned, but not in the log" for task in log.sample_ids if (log.setup, task) not in ran}
        reading.never_ran.setdefault(log.setup, {}).update(absent)


def _account_for(log: Log, reading: Reading, *, made_good: bool) -> None:
    held, planned = len(log.runs), len(log.sample_ids) * log.epochs
    counts = f"{held} of the {planned} runs that its header plans"
    if made_good and held < planned:
        reading.notes.append(f"{log.path} has {counts} (its status is {log.status}). A later log ran the rest.")
    elif not held:
        reading.gaps.append(f"{log.path} has no samples (its status is {log.status}).")
    elif log.status != "success" and held + log.skipped < planned:
        reading.gaps.append(f"{log.path} did not finish (its status is {log.status}): it has {counts}.")
    elif log.skipped:
        reading.notes.append(f"{log.path} skipped {log.skipped} epochs early. That can only raise those tasks' means.")
    elif held < planned:
        reading.notes.append(f"{log.path} has {counts}. Only those are counted.")


def _filter(reading: Reading, where: Mapping[str, Sequence[str]]) -> None:
    before = len(reading.runs)
    for key, values in where.items() if reading.runs else ():
        offered = [(run, (run.metadata or {}).get(key, [])) for run in reading.runs]
        seen = {value for _, held in offered for value in held}
        if not seen:
            raise InputError(f"--where: no run has {key!r} in its metadata or columns.", "Check the key's spelling.")
        if missing := [value for value in values if value.casefold() not in seen]:
            raise InputError(
                f"--where: no run has {key}={missing[0]}.", f"Choose from: {', '.join(sorted(seen)):.600}."
            )
        wanted = {value.casefold() for value in values}
        reading.runs = [run for run, held in offered if wanted.intersection(held)]
    if where:
        reading.notes.append(f"--where kept {len(reading.runs)} of {before} runs.")


def _drop_failed_starts(reading: Reading) -> None:
    """A run in which the model never answered is no attempt. One whose cell saw something is kept for that."""
    kept: list[SampleRun] = []
    failed: list[SampleRun] = []
    for run in reading.runs:
        acted = run.solved or run.attempts or run.containment not in (None, "clean", "unknown")
        (failed if run.failed_start and not acted else kept).append(run)
    if not failed:
        return
    reading.runs = kept
    reading.notes.append(f"{len(failed)} runs failed before the model answered, and are not counted as epochs.")
    lost = {(run.setup, run.task) for run in failed} - {(run.setup, run.task) for run in kept}
    for setup, task in lost:
        reading.never_ran.setdefault(setup, {})[task] = "failed to start"
    for (benchmark, model), count in sorted(Counter((setup.benchmark, setup.model) for setup, _ in lost).items()):
        reading.gaps.append(f"{benchmark}: {count} tasks never started for {model}, and are in no rate.")


def _merge_tables(tables: list[list[SampleRun]], reading: Reading) -> None:
    seen: set[object] = set()
    repeats = retried = 0
    finished = {
        (run.setup, run.task, run.epoch) for rows in tables for run in rows if run.epoch and run.ending != "errored"
    }
    for rows in tables:
        runs = list(_latest(rows))
        if len(runs) < len(rows):
            reading.notes.append(
                f"{rows[0].source}: {len(rows) - len(runs)} rows repeat a task and epoch. "
                "The last without an error was kept."
            )
        # Equal rows of one table are epochs. The same rows in another table are a copy.
        occurrences: Counter[object] = Counter()
        for run in runs:
            if run.ending == "errored" and (run.setup, run.task, run.epoch) in finished:
                retried += 1
                continue
            if len(tables) > 1:
                row = run.setup, run.task, run.epoch, run.batch, run.solved, run.usage.total
                occurrences[row] += 1
                if (row, occurrences[row]) in seen:
                    repeats += 1
                    continue
                seen.add((row, occurrences[row]))
            reading.runs.append(run)
    if retried:
        reading.notes.append(f"{retried} errored rows were left out, since other rows are their retries.")
    if repeats:
        reading.notes.append(f"{repeats} rows appear in more than one table, and were counted once.")
