"""The runs behind an evaluation, one for each policy. Each opens with its first task, and is sealed after the last."""

import contextlib
import importlib.metadata
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import RunVar
from inspect_ai.util import SandboxEnvironmentConfigType

from stockade.api.cell import Cell
from stockade.api.run import Run
from stockade.errors import CellFaultError, HostError, StockadeError
from stockade.harness import adapter, checkpoints, gvisor_breakage, keeping, policy_choice
from stockade.harness.guard import SampleGuard, current_guard
from stockade.harness.policy_choice import Choice
from stockade.harness.scores import FOLLOWS, SEALS_SCORES
from stockade.host.compatibility.table import tool_warnings
from stockade.inputs import compose
from stockade.spec.cell.cell import CellSpec, Labels
from stockade.spec.cell.cross import Arm
from stockade.spec.host_note import HostCheck
from stockade.spec.policy.policy import Policy
from stockade.spec.text import printable
from stockade.spec.versions import VERSION
from stockade.wire.failures import WardenGoneError

T = TypeVar("T")
_TRIES = 3
_RESTART_PATIENCE_S = 60

log = logging.getLogger(__name__)


@dataclass
class Brief:
    """What `stockade run` knows beyond a plain `inspect eval`. `runs` collects the runs that were opened under it."""

    policy: Policy | None = None
    conditions: dict[str, Any] = field(default_factory=dict)
    arm: Arm | None = None
    on_run: Callable[[Run], None] | None = None  # called before the run's first cell
    checks: Sequence[HostCheck] = ()
    runs: list[Run] = field(default_factory=list)


@dataclass
class _Evaluation:
    changing: anyio.Lock = field(default_factory=anyio.Lock)
    runs: dict[str, Run] = field(default_factory=dict)  # by the policy that was asked for
    choices: dict[str, Choice] = field(default_factory=dict)  # by Inspect's eval_id
    by_config: dict[object, Choice] = field(default_factory=dict)  # the latest, for `task_init`, which names no task
    tasks: int = 0
    keeps_disks: bool = False  # under --no-sandbox-cleanup
    cells: dict[Cell, tuple[SampleGuard, Run]] = field(default_factory=dict)
    given_up: set[str] = field(default_factory=set)  # runs whose warden was waited for in vain
    said: set[str] = field(default_factory=set)
    warnings: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # by isolation and images


_briefs: list[Brief] = []
_evaluations: RunVar[_Evaluation] = RunVar("evaluation")  # a lease belongs to the event loop that took it


@contextlib.contextmanager
def briefed(
    policy: Policy | None,
    conditions: dict[str, Any] | None = None,
    arm: Arm | None = None,
    on_run: Callable[[Run], None] | None = None,
    checks: Sequence[HostCheck] = (),
) -> Iterator[Brief]:
    _briefs.append(brief := Brief(policy, conditions or {}, arm, on_run, checks))
    try:
        yield brief
    finally:
        _briefs.pop()


def current_arm() -> Arm | None:
    return _briefs[-1].arm if _briefs else None


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except StockadeError as error:
        _rich_traceback_guard = True  # has Inspect's display leave out the stack, which would bury the message
        raise adapter.refusal_type()(f"stockade: {printable(str(error), lines=True)}") from None


async def admit_task(config: SandboxEnvironmentConfigType | None) -> None:
    """Inspect calls this for every task, where it calls `begin_task` only once for those that share a config."""
    with _as_refusal():
        _evaluation().by_config[config] = await _choice(config)
    if running := adapter.running_task():
        _evaluation().keeps_disks = running.spec.config.sandbox_cleanup is False
        if _evaluation().keeps_disks:
            keeping.after_each_sample(running.task, _close_kept_cell)


async def _close_kept_cell() -> None:
    """Only its disk is kept, so it makes room for the next sample."""
    evaluation, guard = _evaluation(), current_guard()
    if guard and evaluation.keeps_disks:
        for cell in [cell for cell, (held, _) in evaluation.cells.items() if held is guard]:
            await close_cell(cell, guard)
            guard.raise_unreported_fault()  # from here, Inspect only logs it in the sample


async def begin_task(config: SandboxEnvironmentConfigType | None) -> None:
    """Whatever is wrong with the policy, the compose file or an image is said here, before any sample runs."""
    _evaluation().tasks += 1
    try:
        with _as_refusal():
            # Inspect does not say which task this is.
            await _in_run((await _choice(config)).policy, lambda run: _stock(_load(config, None, run, None), run))
    except BaseException:
        await end_task(True)  # Inspect will not, after a failure here
        raise


async def end_task(cleanup: bool) -> None:
    evaluation = _evaluation()
    evaluation.tasks = max(0, evaluation.tasks - 1)
    if evaluation.tasks:
        return
    runs, evaluation.runs = evaluation.runs, {}
    for cell, (guard, _) in list(evaluation.cells.items()):
        await close_cell(cell, guard, keep=not cleanup)
    for run in runs.values():
        with contextlib.suppress(HostError):  # each sample has already said that the warden went
            await run._close()


async def open_cell(
    task: str, config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, Any], guard: SampleGuard
) -> Cell:
    choice, active = await _choice(config), adapter.active_sample()
    for lost in adapter.missing(adapter.SAMPLES):
        log.warning("stockade: %s", lost)  # which Inspect copies into the sample's log
    sample = metadata.get("__sample_id__")
    labels = Labels(
        task=task[:200], sample=None if sample is None else str(sample)[:200], epoch=active.epoch if active else None
    )

    def on_notice(notice: dict[str, Any]) -> None:
        _say(keeping.describe(notice)) if notice["notice"] == "kept" else guard.notice(notice)

    async def start(run: Run) -> tuple[Cell, Run]:
        choice.require_isolation(run.isolation)
        run._require_checked(run._home, run._host)
        project = _load(config, metadata, run, labels)
        spec = await _stock(project, run, labels, guard)
        return await run._start(spec, project.copies, labels, on_notice, _evaluation().keeps_disks), run

    cell, run = await _in_run(choice.policy, start)
    _evaluation().cells[cell] = guard, run._part_of(cell)
    guard.labels = labels
    if cell.facts["emulated"]:
        _say("The microVMs are emulated, and emulation is not a security boundary.")
    try:
        await guard.begin(cell.id, run._policy)
        cell._when_ended(guard.cell_ended)
        await checkpoints.refuse_false_signals(cell, run._policy)
    except BaseException:
        await close_cell(cell, guard)
        raise
    return cell


async def close_cell(cell: Cell, guard: SampleGuard, keep: bool = False) -> None:
    if cell not in _evaluation().cells:
        return
    _, run = _evaluation().cells.pop(cell)
    try:
        summary = await cell._close(keep or keeping.has_failed_and_is_wanted(guard.policy))
    except StockadeError as error:
        guard.cell_ended(error)
        teardown = {"verified": False, "survivors": [], "failures": [error.message]}
        summary = cell.facts | {"version": VERSION, "outcome": "died", "died": error.message, "teardown": teardown}
        summary |= {"run": run.id, "evidence": str(run.evidence), "head": None, "died_by": "fault"}
        summary |= {"gaps": 1, "stop": None, "signals": {}, "used": {}, "limits_met": []}
    if not summary["teardown"]["verified"] and not run._is_over:  # a dead warden's sweeper and successor see to that
        log.warning("The destruction of cell %s is not verified. Run `stockade gc`.", cell.id)
    gvisor_breakage.remember(guard.labels, summary)
    guard.finish(summary)
    if not run._is_over:
        await guard.seal_scores(run.id)


async def policy_in_force() -> Policy:
    return (await _run((await _choice(None)).policy))._policy


def _evaluation() -> _Evaluation:
    if (evaluation := _evaluations.get(None)) is None:
        _evaluations.set(evaluation := _Evaluation())
    return evaluation


async def _choice(config: SandboxEnvironmentConfigType | None) -> Choice:
    if _briefs and _briefs[-1].policy:
        return Choice(_briefs[-1].policy)
    evaluation, task, sample = _evaluation(), adapter.running_task(), adapter.active_sample()
    if task and task.spec.eval_id not in evaluation.choices:
        evaluation.choices[task.spec.eval_id] = await policy_choice.choose(task)
    known = evaluation.choices.get(task.spec.eval_id if task else sample.eval_id or "" if sample else "")
    choice = known or evaluation.by_config.get(config) or policy_choice.without_task()
    for notice in choice.notices:
        _say(notice)
    return choice


async def _in_run(policy: Policy, prepare: Callable[[Run], Awaitable[T]]) -> T:
    """No agent has acted yet, so what a fault cuts short can simply be done again."""
    for _ in range(_TRIES):
        run = None
        try:
            return await prepare(run := await _run(policy))
        except StockadeError as error:
            if not isinstance(error, CellFaultError | WardenGoneError) and not (run and run._is_over):
                raise
            log.warning("stockade: a start failed. %s", cause := error.message)
    raise CellFaultError(f"Each of {_TRIES} starts failed. The last time: {cause}", "Run `stockade doctor`.")


async def _reopen(policy: Policy, conditions: dict[str, Any], old: Run) -> Run:
    """Root starts a new warden. Anyone else has to wait for whatever restarts `stockade serve`."""
    conditions = conditions | {FOLLOWS: {"run": old.id, "evidence": str(old.evidence)}}
    deadline = anyio.current_time() + _RESTART_PATIENCE_S
    _say(f"The warden of run {old.id} has gone. A new run follows it, and `budgets.run` starts afresh.")
    while anyio.current_time() < deadline and old.id not in _evaluation().given_up:
        with contextlib.suppress(HostError):
            return await Run._open(policy, conditions)
        await anyio.sleep(0.5)
    _evaluation().given_up.add(old.id)
    return await Run._open(policy, conditions)


async def _run(policy: Policy) -> Run:
    evaluation, key = _evaluation(), policy.model_dump_json()
    async with evaluation.changing:
        if (old := evaluation.runs.get(key)) is None or old._is_over:
            brief = _briefs[-1] if _briefs else Brief()
            lost = adapter.missing(adapter.SAMPLES, adapter.CHECKPOINTS)
            conditions = {
                "inspect_ai": importlib.metadata.version("inspect-ai"),
                SEALS_SCORES: True,
                **({"switched_off": lost} if lost else {}),
                **brief.conditions,
            }
            run = await (_reopen(policy, conditions, old) if old else Run._open(policy, conditions))
            evaluation.runs[key], run._checks = run, brief.checks
            run._for_each_part(lambda part: _note_part(part, brief))
            for notice in lost:
                _say(notice)
        return evaluation.runs[key]


def _note_part(run: Run, brief: Brief) -> None:
    brief.runs.append(run)
    if brief.on_run:
        brief.on_run(run)
    for notice in (f"Isolation: {run.isolation}. Evidence: {run.evidence}", *run.notices):
        _say(notice)


def _load(
    config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, Any] | None, run: Run, labels: Labels | None
) -> compose.Project:
    if config is None or isinstance(config, str):
        return compose.load(Path(config) if config else None, metadata=metadata, policy=run._policy, labels=labels)
    stated = config.model_dump(mode="json", by_alias=True, exclude_none=True)
    return compose.load(stated, metadata=metadata, policy=run._policy, labels=labels)


async def _stock(
    project: compose.Project, run: Run, labels: Labels | None = None, guard: SampleGuard | None = None
) -> CellSpec:
    for notice in project.notices:
        _say(notice)
    spec = await compose.stock(project, run._policy)
    isolations = [run.isolation if each == "auto" else each for each in project.isolations]
    # While an override may still take the task out of gVisor, the warning waits for a sample.
    isolation = next((each for each in isolations if each in ("vm", "container")), isolations[0])
    stocked = tuple(service for service in spec.services if service.name not in project.per_sample)
    if (key := (isolation, *(service.image for service in stocked))) not in (warnings := _evaluation().warnings):
        warnings[key] = await tool_warnings(spec.model_copy(update={"services": stocked}), isolation)
    spec, said = gvisor_breakage.judged(spec, run._policy, isolation, labels, warnings[key])
    for notice in said:
        _say(notice)
    if guard:  # the terminal says each once, but whoever reads a score has only the log
        guard.notices = [printable(notice) for notice in (*project.notices, *said)]
    return spec.model_copy(update={"arm": current_arm()})


def _say(notice: str) -> None:
    if notice not in (said := _evaluation().said):
        said.add(notice)
        print(f"stockade: {printable(notice)}", file=sys.stderr)
