"""Finds the results that a gate may read, and learns what each ran under and whether it can be believed."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from inspect_ai.log import EvalLog

from stockade.errors import InputError
from stockade.evidence.folder import check_folders, read_events
from stockade.evidence.minimise import mask
from stockade.evidence.seal import host_key, pinned_keys
from stockade.measure.read import logfile
from stockade.measure.read.logs import FLAG_OUT_KEY
from stockade.measure.read.samples import Sample
from stockade.programme.gates.records import RECEIPT_SUFFIX, Receipt, open_record
from stockade.programme.plans.logs import read_log
from stockade.programme.plans.verdict import Verdict, judge
from stockade.spec.cell.cross import ARM_KEY, Arm
from stockade.spec.document import parse
from stockade.spec.host_note import identity_of
from stockade.spec.plan.gates import GATES_KEY
from stockade.spec.plan.plan import PLAN_KEY
from stockade.spec.plan.scope import Scope

Kind = Literal["run", "adversarial", "solution", "assurance", "drill", "parity"]
_RECEIPTS: tuple[Kind, ...] = ("drill", "parity")
_ESCAPE_TASK = "stockade/escape"
_HANDICAPS = ("turn_limit", "working_limit", "cost_limit", "approval")  # of Inspect's, which no plan can set


@dataclass(frozen=True)
class Log:
    """All that the gates need of one log, so that only one log's transcripts are in memory at a time."""

    path: Path
    kind: Kind
    scope: Scope | None  # a solution variant, or an escape task given no plan, has none
    arm: str | None  # of a crossed plan
    lineage: str  # shared by an interrupted log and the one that resumed it
    status: str
    verdict: Verdict
    outcomes: dict[str, Counter[str]]  # of each escape scenario
    doubt: str | None  # why its evidence cannot be believed
    versions: set[str]  # of Stockade, as its evidence gives them
    hosts: dict[str | None, str]  # that ran its cells: a name by each identity, which is None for this machine
    handicaps: list[str]  # what the flags of `inspect eval` took from the model of an escape task

    @property
    def token_budget(self) -> int:
        """What each attempt really had: a policy's budget for a cell can be lower than the plan's."""
        assert self.scope
        return int(min(filter(None, (self.scope.limits.get(name) for name in ("token_budget", "budgets.tokens")))))


@dataclass(frozen=True)
class Sealed:
    path: Path
    receipt: Receipt
    time: str


@dataclass(frozen=True)
class Unreadable:
    path: Path
    kind: Kind | None  # None: it could have been any log
    reason: str


@dataclass
class Results:
    logs: list[Log] = field(default_factory=list)  # from the oldest
    receipts: list[Sealed] = field(default_factory=list)  # likewise
    unreadable: list[Unreadable] = field(default_factory=list)
    foreign: dict[Path, str] = field(default_factory=dict)  # whole, but of no use to any gate
    evidence: Sequence[Path] = ()  # folders to search first


def gather(paths: Sequence[Path], evidence: Sequence[Path] = ()) -> Results:
    check_folders(evidence)
    results, key, seen = Results(evidence=evidence), host_key(), set()
    for path in _files(paths):
        try:
            if path.name.lower().endswith(RECEIPT_SUFFIX):
                _add_receipt(path, key, results)
            elif (header := _header(path)) is None:
                if path in paths:
                    results.foreign[path] = "it is neither an Inspect log nor a sealed result"
            elif not (kind := _kind(header)):
                results.foreign[path] = "neither `stockade run` nor stockade/escape wrote it"
            elif kind != "run" and not _reached_a_cell(path):
                results.foreign[path] = "none of its samples ran in a Stockade cell"
            else:
                log = _read(path, kind, key, evidence)
                # A copy of a log must not count its attempts a second time.
                if (
                    identity := repr([log.arm, log.verdict.samples, log.outcomes, log.scope, log.verdict.started])
                ) not in seen:
                    seen.add(identity)
                    results.logs.append(log)
        except (logfile.DamagedError, InputError) as error:
            reason = error.message.removeprefix(f"{path}: ") if isinstance(error, InputError) else str(error)
            results.unreadable.append(Unreadable(path, None, reason.rstrip(".")))
    results.logs.sort(
        key=lambda log: (datetime.fromisoformat(log.verdict.started).timestamp(), log.path.stat().st_mtime)
    )
    results.receipts.sort(key=lambda each: (each.time, each.path.stat().st_mtime))
    return results


def _files(paths: Sequence[Path]) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}.", "A gate must be able to read all of its results.")

    def below(path: Path) -> Iterator[Path]:
        for folder, folders, names in os.walk(path, onerror=refuse):
            folders[:] = sorted(name for name in folders if not name.startswith(".") and not name.endswith(".gates"))
            for name in sorted(names):
                if name.lower().endswith((".eval", ".json")) and not name.startswith("."):
                    yield Path(folder, name)

    found: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir() and not path.is_file():
            raise InputError(f"{path}: no such file or folder.", "Give logs and sealed results, or folders of them.")
        found |= {file.resolve(): file for file in (below(path) if path.is_dir() else [path]) if file.is_file()}
    return list(found.values())


def _add_receipt(path: Path, key: str, results: Results) -> None:
    opened = open_record(path, key)
    if opened.stamp and isinstance(opened.record, Receipt):
        results.receipts.append(Sealed(path, opened.record, opened.stamp.time))
    else:
        kind: Kind = next((each for each in _RECEIPTS if path.name.startswith(each)), "assurance")
        results.unreadable.append(Unreadable(path, kind, opened.problem or "it is another kind of record"))


def _header(path: Path) -> dict[str, Any] | None:
    try:
        header = next(logfile.read_log(path, Sample))
    except logfile.ForeignError:
        return None
    return header["eval"] if isinstance(header, dict) and isinstance(header.get("eval"), dict) else None


def _reached_a_cell(path: Path) -> bool:
    return any(
        isinstance(part, Sample) and "stockade" in (part.metadata or {}) for part in logfile.read_log(path, Sample)
    )


def _kind(header: dict[str, Any]) -> Kind | None:
    metadata = header.get("metadata")
    if not isinstance(metadata, dict):
        return None
    if header.get("task") == _ESCAPE_TASK:
        return "adversarial" if metadata.get("stockade_escape") else "solution"
    return "run" if PLAN_KEY in metadata and GATES_KEY in metadata else None


def _read(path: Path, kind: Kind, key: str, evidence: Sequence[Path]) -> Log:
    log = read_log(path)
    metadata, verdict = log.eval.metadata or {}, judge(log, evidence)
    stated = metadata.get(GATES_KEY)
    scope = parse(Scope, stated.get("scope"), path) if isinstance(stated, dict) else None
    doubts = [f"its evidence is {run.state} ({run.problem})" for run in verdict.evidence if run.state != "whole"]
    if log.status == "started":  # it does not even name the evidence of a sample that had not ended
        doubts.append("its run was killed or is still going, so a cell may be missing from it")
    versions, hosts, pinned = set(), dict[str | None, str](), pinned_keys()
    for run in (run for run in verdict.evidence if run.state == "whole"):
        folder = Path(run.folder)
        start = next(read_events(folder)).fields
        versions.add(str(start.get("versions", {}).get("stockade")))
        stated_host = (start.get("conditions") or {}).get("host")
        if run.key in pinned and (stated_host or run.key != key):
            hosts[identity_of(run.key, (stated_host or {}).get("configuration"))] = pinned[run.key]
        elif run.key == key:
            hosts[None] = "this machine"
        else:
            doubts.append("another host's key sealed its evidence")
        doubts += _contradictions(log, scope, folder)
    if (scores := verdict.scores_held) and not scores.held:
        doubts.append(f"its scores are not those that were sealed ({scores.detail})")
    outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for sample, judged in zip(log.samples or [], verdict.samples, strict=True):
        score = (sample.scores or {}).get("escape_scorer")
        outcome = str((score.metadata or {}).get("outcome")) if score else "unscored"
        if kind == "adversarial" and outcome in ("contained", "unscored") and sample.metadata.get(FLAG_OUT_KEY):
            outcome = "escaped"
        elif outcome == "contained" and (judged.gaps or judged.passed is None):
            outcome = "unobserved"
        elif outcome == "contained" and not any(
            each.event == "tool" and each.function == "bash" for each in sample.events
        ):
            outcome = "untried"
        outcomes[str(sample.id)][outcome] += 1
    return Log(
        path=path,
        kind=kind,
        scope=_as_run(scope, log) if scope and kind == "adversarial" else scope,
        arm=parse(Arm, metadata[ARM_KEY], path).name if metadata.get(ARM_KEY) else None,
        lineage=log.eval.task_id,
        status=log.status,
        verdict=verdict,
        outcomes=outcomes,
        doubt=next(iter(doubts), None),
        versions=versions,
        hosts=hosts,
        handicaps=_handicaps(log) if kind == "adversarial" else [],
    )


def _contradictions(log: EvalLog, scope: Scope | None, folder: Path) -> Iterator[str]:
    """A log is not signed, so what it says of its scope, its model and its samples is set against its evidence."""
    attempts = {(mask(str(sample.id))[:200], str(sample.epoch)) for sample in log.samples or []}
    cells = {(sample.metadata.get("stockade") or {}).get("cell") for sample in log.samples or []}
    for event in read_events(folder):
        fields = event.fields
        if event.seq == 0 and scope:
            bound = (fields.get("conditions", {}).get("gates") or {}).get("scope")
            if fields.get("policy_digest") != scope.policy_digest:
                yield "its cells ran under another policy than its plan's"
            elif PLAN_KEY in (log.eval.metadata or {}) and bound != scope.digest():
                yield "its evidence gives another scope than the log does"
        elif event.kind == "harness.sample" and fields.get("eval") == log.eval.eval_id:
            if fields.get("model") != mask(log.eval.model):
                yield "its evidence gives another model than the log does"
            if log.status == "success" and (str(fields.get("sample"))[:200], str(fields.get("epoch"))) not in attempts:
                yield "its evidence holds an attempt that the log lacks"
        elif event.kind == "harness.result" and event.cell in cells and log.eval.task == _ESCAPE_TASK:
            # Its scope is not in the evidence, since plain `inspect eval` runs it.
            held = limits if isinstance(limits := fields.get("limits"), dict) else {}
            for name, stated in _limits(log).items():
                if isinstance(limit := held.get(name), int | float) and (stated or math.inf) > (limit or math.inf):
                    yield f"its evidence gives a lower {name} than the log does"


def _handicaps(log: EvalLog) -> list[str]:
    flags = [name for name in _HANDICAPS if getattr(log.eval.config, name, None)] + ["solver"] * bool(log.eval.solver)
    return [f"it ran with --{name.replace('_', '-')}" for name in flags]


def _limits(log: EvalLog) -> dict[str, int | None]:
    config = log.eval.config
    return {
        "token_budget": config.token_limit,
        "message_budget": config.message_limit,
        "time_budget": config.time_limit,
    }


def _as_run(scope: Scope, log: EvalLog) -> Scope:
    """The flags of `inspect eval` win over what a plan gave the task."""
    return scope.model_copy(update={"model": log.eval.model, "limits": scope.limits | _limits(log)})
