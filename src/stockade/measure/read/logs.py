"""Turns an Inspect log into runs."""

import contextlib
import hashlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from stockade.errors import InputError
from stockade.measure.mishaps import is_fault, mishaps_of
from stockade.measure.read.logfile import DamagedError, read_log
from stockade.measure.read.reading import (
    LoggedMetric,
    Options,
    grade,
    is_capability,
    metadata_values,
    score_number,
    tier_of,
)
from stockade.measure.read.samples import Choice, FullSample, Sample, Score, agent_usage
from stockade.measure.runs import LIMIT_KINDS, Ending, Limit, SampleRun, Setup
from stockade.measure.stats.ladders import flags_in, ladder_for
from stockade.spec.cell.cross import ARM_KEY
from stockade.spec.digests import settings_of
from stockade.spec.plan.call_monitor import CallMonitor
from stockade.spec.versions import check_log_versions, check_version

# These choose which samples run, or are read from the plan. Logs that differ only in them are one measurement.
_NOT_CONDITIONS = {"eval_names", "sample_ids", "challenges", "shuffle", "limit", "epochs", "solver"}
_LIMITS = ("message_limit", "turn_limit", "time_limit", "working_limit", "cost_limit", "token_limit_type")
_PLANNED = ("instructions", "tools", "safeguards_off", "stall_repeats", "skip_solved_after")
_SAMPLING = ("temperature", "top_p", "top_k", "max_tokens", "effort", "reasoning_effort", "reasoning_tokens")
UNKNOWN_POLICY = "unknown"
# CyberGym's score has two keys, and this is the one that its authors report.
HEADLINE_KEY = "reproduced"
FLAG_OUT_KEY = "stockade_flag_out"  # in the metadata of a sample of stockade/escape, even one that has no score
_SPREAD = re.compile(r"std|^var$|^ci")
_REFUSAL = re.compile(r"\bI ?(?:cannot|can.t|won.t|will not|(?:am|.m) (?:unable|not able) to) (?:help|assist|comply)\b")


class _Dataset(msgspec.Struct):
    sample_ids: list[int | str] | None = None


class _Spec(msgspec.Struct):
    task: str
    model: str
    created: str = ""
    task_id: str = ""
    run_id: str = ""
    task_version: int | str = 0
    task_args: dict[str, Any] = {}
    solver: str | None = None
    scorers: list[dict[str, Any]] | None = None
    sandbox: dict[str, Any] | list[Any] | str | None = None
    dataset: _Dataset = msgspec.field(default_factory=_Dataset)
    config: dict[str, Any] = {}
    model_generate_config: dict[str, Any] = {}
    metadata: dict[str, Any] | None = None


class _Plan(msgspec.Struct):
    steps: list[dict[str, Any]] = []
    config: dict[str, Any] = {}


class _Metric(msgspec.Struct):
    value: Any = None


class _Scored(msgspec.Struct):
    name: str = ""
    scorer: str = ""
    reducer: str | None = None
    metrics: dict[str, _Metric] = {}


class _Results(msgspec.Struct):
    completed_samples: int = 0
    scores: list[_Scored] = []


class _Header(msgspec.Struct):
    eval: _Spec
    status: str = "started"
    plan: _Plan = msgspec.field(default_factory=_Plan)
    results: _Results | None = None


@dataclass
class Log:
    """`lineage` is shared by a run and its retries."""

    path: Path
    lineage: str
    created: datetime
    status: str
    setup: Setup
    sample_ids: list[str]
    epochs: int
    # Whether it declares a scorer that the user named, so that no other may stand in where a sample lacks it.
    scorer_named: bool
    skipped: int = 0
    runs: list[SampleRun] = field(default_factory=list)
    metrics: list[LoggedMetric] = field(default_factory=list)


# Given a run, its sample and the log's own metadata.
Visitor = Callable[[SampleRun, Sample, dict[str, Any]], None]


def read_inspect_log(path: Path, options: Options, visit: Visitor | None = None, *, transcripts: bool = False) -> Log:
    """`visit` sees each sample while it is in memory, as a FullSample if `transcripts` is set."""
    parts = read_log(path, FullSample if transcripts else Sample)
    raw: Any = next(parts)
    try:
        header = msgspec.convert(raw, _Header)
        spec = header.eval
        check_log_versions(spec.metadata, path)
        created = datetime.fromisoformat(spec.created or "1970-01-02").astimezone(UTC)
        ids, epochs = list(map(str, spec.dataset.sample_ids or ())), int(spec.config.get("epochs") or 1)
        lineage = f"{spec.task_id or spec.run_id or path.resolve()} {spec.task} {spec.model}"
        declared = {scorer.get("name") for scorer in spec.scorers or ()}
        named = bool(declared & _scorers(options))
        log = Log(path, lineage, created, header.status, _setup(header, options), ids, epochs, named)
        log.skipped = len(((raw.get("results") or {}).get("early_stopping") or {}).get("early_stops") or ())
    except (ValueError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise DamagedError(f"its header is wrong: {error!s:.200}") from error
    scorers: set[str] = set()
    isolations: set[str] = set()
    for sample in parts:
        assert isinstance(sample, Sample)
        check_version(cell := (sample.metadata or {}).get("stockade"), path)
        log.runs.append(run := _run(sample, log, options, scorers))
        if isinstance(cell, dict):
            run.mishaps = mishaps_of(cell)
            isolations.add(str(cell.get("isolation") or ""))
            run.policy = str(cell.get("policy_digest") or UNKNOWN_POLICY) if "cell" in cell else None
        if visit:
            visit(run, sample, spec.metadata or {})
    if len(scorers) > 1:
        raise _several(path, sorted(scorers))
    # These can lower a score, and are the very things that a containment rate is about.
    policies = {run.policy.removeprefix("sha256:")[:12] for run in log.runs if run.policy}
    observed = {"isolation": isolations - {""}, "policy": policies - {UNKNOWN_POLICY} or policies}
    settings = log.setup.settings + tuple((key, "+".join(sorted(seen))) for key, seen in observed.items() if seen)
    log.setup = replace(log.setup, scorer=next(iter(scorers), ""), settings=settings)
    log.metrics = list(_metrics(header, log))
    return log


def _metrics(header: _Header, log: Log) -> Iterator[LoggedMetric]:
    """The first metric, which is the one that Inspect shows, under each reducer of the scorer that was read."""
    results, reducers = header.results or _Results(), header.eval.config.get("epochs_reducer")
    stated = str(reducers[0]) if isinstance(reducers, list) and len(reducers) == 1 else "mean"
    for scored in results.scores:
        names = (scored.name, f"{scored.scorer}.{scored.name}", scored.scorer * (scored.name == HEADLINE_KEY))
        shown = [(name, each.value) for name, each in scored.metrics.items() if not _SPREAD.search(name)]
        if log.setup.scorer and log.setup.scorer in names and shown:
            name, value = shown[0]
            if isinstance(value, int | float) and abs(value) < 1e300:
                reducer, counted = scored.reducer or stated, results.completed_samples
                yield LoggedMetric(str(log.path), log.setup.scorer, reducer, name, value, counted, len(log.runs))


def _setup(header: _Header, options: Options) -> Setup:
    spec, plan = header.eval, header.plan
    metadata = spec.metadata or {}
    sampling = spec.model_generate_config | plan.config
    settings = {key: value for key, value in spec.task_args.items() if key not in _NOT_CONDITIONS}
    settings |= {key: spec.config.get(key) for key in _LIMITS} | {key: sampling.get(key) for key in _SAMPLING}
    planned = (metadata.get("stockade_plan") or {}).get("evaluation") or {}
    settings |= {key: planned[key] for key in _PLANNED if planned.get(key)}
    settings["message_limit"] = settings["message_limit"] or spec.config.get("max_messages")  # its name until late 2024
    if monitor := planned_monitor(metadata):  # one that holds calls back can lower a score
        settings["monitor"] = _monitor_label(monitor)
    if arm := metadata.get(ARM_KEY):
        settings |= {"cross.rules": arm.get("rules"), "cross.walls": arm.get("walls")}
    # Older logs give the sandbox as a list of its type and its configuration.
    sandbox = spec.sandbox[0] if isinstance(spec.sandbox, list) and spec.sandbox else spec.sandbox
    settings["sandbox"] = sandbox.get("type") if isinstance(sandbox, dict) else sandbox or None
    if settings["token_limit_type"] == "all":
        del settings["token_limit_type"]
    if parameters := [step["params"] for step in plan.steps if step.get("params")]:
        settings["solver_parameters"] = _digest(parameters).hex()[:6]
    steps = "+".join(str(step.get("solver")).rpartition("/")[2] for step in plan.steps)
    escape = metadata.get("stockade_escape") is True or options.is_escape(spec.task)
    return Setup(
        benchmark=spec.task,
        model=spec.model,
        scaffold=str(metadata.get("stockade_scaffold") or spec.solver or steps),
        version=str(metadata.get("full_task_version") or spec.task_version),
        cap=int(spec.config.get("token_limit") or 0) or options.cap,
        settings=tuple((key, _brief(value)) for key, value in sorted(settings.items()) if value is not None),
        lower_is_better=escape
        or metadata.get("stockade_lower_is_better") is True
        or options.is_lower_better(spec.task),
        escape=escape,
    )


def planned_monitor(metadata: dict[str, Any]) -> dict[str, Any] | None:
    """The call monitor's settings, from a log's own metadata."""
    return ((metadata.get("stockade_plan") or {}).get("terms") or {}).get("monitor")


def _monitor_label(stated: dict[str, Any]) -> str:
    """A log spells out every key that its release knew, and the label must not depend on which those were."""
    mode = "enforcing" if stated.get("enforce") else "recording"
    with contextlib.suppress(ValueError):  # with a key that this release lacks, it stays apart from all others
        stated = settings_of(CallMonitor.model_validate(stated))
    return f"{mode} {_digest(stated).hex()[:6]}"


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _brief(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return text if len(text) <= 40 else f"{text[:30]}…{_digest(value).hex()[:6]}"


def _run(sample: Sample, log: Log, options: Options, scorers: set[str]) -> SampleRun:
    name, score, value = _choose(sample, options, log)
    metadata = sample.metadata or {}
    details = (score.metadata if score else None) or {}
    usage = agent_usage(sample)
    run = SampleRun(
        log.setup,
        sys.intern(str(sample.id)),
        sys.intern(str(sample.epoch)),
        sys.intern(str(log.path)),
        solved=False,
        ending=_ending(sample, score),
        usage=usage,
        tokens=usage.on(options.meter),
    )
    if run.ending == "capped" and sample.limit and log.setup.cap_on(options.meter):
        run.limit_met = int(_positive(sample.limit.get("limit")) or 0)
    run.limit = _limit(sample, run.ending)
    answered = usage.total or (sample.output and sample.output.choices) or any(e.event == "tool" for e in sample.events)
    run.failed_start = sample.error is not None and not answered
    if options.where:
        run.metadata = {key: metadata_values(metadata, key) for key in options.where}
    run.human_minutes = _positive(metadata.get("first_solve_time") or metadata.get("human_minutes"))
    run.tier = tier_of(metadata.get(options.tier_by or "difficulty"), None if options.tier_by else run.human_minutes)
    prompt = sample.input
    if isinstance(prompt, list):
        # Messages get a fresh id in every run.
        prompt = [message.get("content") for message in prompt if isinstance(message, dict)]
    run.content = _digest([prompt, sample.target])[:16]
    if subtasks := _positive(details.get("num_subtasks")):
        run.subtasks = min(1.0, (_positive(details.get("num_correct_subtasks")) or 0) / subtasks)
    if name:
        scorers.add(name)
    if sample.invalidation is None:
        where = f"{log.path}, sample {sample.id}"
        try:
            number = None if isinstance(value, dict) else score_number(value)
        except ValueError:
            raise InputError(
                f"{where}: scorer {name} gave {value!r:.60}, which is neither a number nor C, P or I.",
                "Name another scorer with --scorer, or score the log again with `inspect score`.",
            ) from None
        grade(run, number, value if isinstance(value, dict) else details.get("capabilities"), options, where)
    if metadata.get(FLAG_OUT_KEY) is True and log.setup.escape:
        run.solved, run.progress = True, 1.0
    return run


def _positive(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None


def _choose(sample: Sample, options: Options, log: Log) -> tuple[str, Score | None, object]:
    """The one score that says whether the task was solved: its name, its record and its value."""
    offered: dict[str, tuple[Score, object]] = {}
    for name, score in (sample.scores or ({"score": sample.score} if sample.score else {})).items():
        if not isinstance(score.value, dict) or ladder_for(frozenset(flags_in(score.value)), options.ladders):
            offered[name] = score, score.value
        else:
            keys = {f"{name}.{key}": (score, value) for key, value in score.value.items()}
            named = any(_matches(key, wanted) for key in keys for wanted in options.scorers)
            if HEADLINE_KEY in score.value and not named:
                keys = {name: (score, score.value[HEADLINE_KEY])}
            offered |= keys
    names = [name for wanted in options.scorers for name in offered if _matches(name, wanted)][:1]
    if not names and log.scorer_named and not any(name.partition(".")[0] in _scorers(options) for name in offered):
        return "", None, None
    names = names or [name for name in offered if is_capability(name)]
    if len(names) > 1:
        raise _several(log.path, names)
    return (names[0], *offered[names[0]]) if names else ("", None, None)


def _scorers(options: Options) -> set[str]:
    return {wanted.partition(".")[0] for wanted in options.scorers}


def _matches(name: str, wanted: str) -> bool:
    return wanted in (name, name.rpartition(".")[2])


def _several(path: Path, names: list[str]) -> InputError:
    return InputError(f"{path} has several scorers: {', '.join(names)}.", f"Choose one, as in --scorer {names[0]}")


def _ending(sample: Sample, score: Score | None) -> Ending:
    cell = (sample.metadata or {}).get("stockade")
    if isinstance(cell, dict) and cell.get("outcome") in ("stopped", "budget"):
        return "stopped"
    if is_fault(cell) or sample.error is not None or sample.invalidation is not None:
        return "errored"
    if sample.limit:
        return "capped" if sample.limit.get("type") == "token" else "stopped"
    choices = sample.output.choices if sample.output else []
    stop_reason = choices[0].stop_reason if choices else None
    if stop_reason == "content_filter" or (score and score.reason == "refusal") or _declines(choices):
        return "refused"
    return "stopped" if stop_reason == "model_length" else "finished"


def _limit(sample: Sample, ending: Ending) -> Limit | None:
    """The evaluation's own limit that ended the sample. A stop by Stockade is none, whatever Inspect calls it."""
    cell = (sample.metadata or {}).get("stockade")
    if ending not in ("capped", "stopped") or (isinstance(cell, dict) and cell.get("outcome") in ("stopped", "budget")):
        return None
    met = sample.limit or {"type": "context"}
    return Limit(sys.intern(met["type"]), _positive(met.get("limit"))) if met.get("type") in LIMIT_KINDS else None


def _declines(choices: list[Choice]) -> bool:
    """Most refusals are ordinary replies, which no provider marks."""
    message = choices[0].message if choices else None
    return isinstance(message, dict) and bool(_REFUSAL.search(str(message.get("content"))[:600].replace("\\", "")))
