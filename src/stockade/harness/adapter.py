"""Every private name of Inspect's that Stockade uses. No other file may use one.

Each is imported at its first use, so a rename upstream costs only the feature that needs it. Write `adapter.name(...)`,
never `from adapter import name`, which would load it with the entry point. tests/core/test_adapter.py is the contract.
"""

import functools
import importlib
import importlib.metadata
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inspect_ai import Task
from inspect_ai.event import Event
from inspect_ai.log import EvalSample, EvalSpec
from inspect_ai.util import SandboxEnvironment, registry_info

from stockade.errors import HostError, InputError

OLDEST_TESTED, NEWEST_TESTED = "0.3.297", "0.3.299"
FIX = f"pip install 'inspect-ai>={OLDEST_TESTED},<={NEWEST_TESTED}', the tested range, or upgrade Stockade."

PLANS = "plans cannot be checked or run"
RESUME = "a plan cannot be resumed"
BENCHMARKS = "a task cannot be loaded by its name"
MONITOR = "a plan with a call monitor cannot run"
TASKS = "a retry cannot be held to its first policy, and a stockade.yaml beside a task is not found"
RETRIES = "what a cancelled sample did is not carried into the log of its task's retry"
CHECKPOINTS = "what a checkpoint reads and restores may count against the agent"
SAMPLES = (
    "Stockade cannot reach a running sample: token and tool-call budgets are NOT enforced, a frozen cell does not hold "
    "the model, a stopped cell ends its sample only at the next command, and the log gets no account of the cell"
)


@dataclass(frozen=True)
class Private:
    module: str
    without: str  # what its loss means
    parameters: str = ""  # the first ones, in order
    members: str = ""  # of a class


PRIVATE = {
    "load_tasks": Private("_eval.loader", BENCHMARKS, "task_specs task_args"),
    "registry_lookup": Private("_util.registry", BENCHMARKS, "type name"),
    "registry_params": Private("_util.registry", PLANS, "o"),
    "solver_from_spec": Private("_eval.loader", "a plan cannot replace its task's scaffold", "spec"),
    "resolve_task_sandbox": Private("_eval.loader", PLANS, "task sandbox"),
    "resolve_sandbox": Private("_eval.task.sandbox", PLANS, "sandbox sample task_name task_dir"),
    "task_run_dir": Private("_eval.task.util", PLANS, "task"),
    "resolve_task_args": Private("_eval.loader", RESUME, "task"),
    "PreviousTask": Private("_eval.task.task", RESUME, "id task task_args model model_roles sandbox log log_info"),
    "registry_find_sandboxenv": Private("util._sandbox.registry", "`assure --sandbox` cannot run", "envtype"),
    "PrerequisiteError": Private("_util.error", "a refusal is shown with a traceback", "message"),
    "sample_active": Private("log._samples", SAMPLES),
    "ActiveSample": Private(
        "log._samples",
        SAMPLES,
        members="agent_name epoch error_retries eval_id interrupt limit_exceeded live_state model sample sample_uuid "
        "sentinel_failed solve_has_ended task tg time_limit transcript",
    ),
    "stable_task_id_for_eval": Private("_control.eval_state", RETRIES, "eval_id"),
    "Transcript": Private("log._transcript", SAMPLES, members="_event"),
    "TaskRunOptions": Private("_eval.task.run", TASKS, members="task logger sample_source"),
    "TaskLogger": Private("_eval.task.log", TASKS, members="eval"),
    "EvalSampleSource": Private("_eval.task.run", TASKS, members="seed prior_created"),
    "SeedSource": Private("_eval.task.run", TASKS, members="source"),
    "task_run": Private("_eval.task.run", TASKS, "options"),
    "_CheckpointerSetup": Private(
        "util._checkpoint.checkpointer_impl", CHECKPOINTS, members="_config _resume_checkpoint"
    ),
    "ResolvedCheckpointConfig": Private("util._checkpoint.config", CHECKPOINTS, members="sandbox_paths"),
    "_tool_approver": Private("approval._apply", MONITOR),
    "PolicyApprover": Private("approval._policy", MONITOR, members="_matchers"),
}

if TYPE_CHECKING:
    from inspect_ai._eval.loader import load_tasks as load_tasks
    from inspect_ai._eval.loader import resolve_task_args as resolve_task_args
    from inspect_ai._eval.loader import resolve_task_sandbox as resolve_task_sandbox
    from inspect_ai._eval.loader import solver_from_spec as solver_from_spec
    from inspect_ai._eval.task.sandbox import resolve_sandbox as resolve_sandbox
    from inspect_ai._eval.task.task import PreviousTask as PreviousTask
    from inspect_ai._eval.task.util import task_run_dir as task_run_dir
    from inspect_ai._util.registry import registry_lookup as registry_lookup
    from inspect_ai.log._samples import ActiveSample as ActiveSample
else:

    def __getattr__(name: str) -> Any:
        if name not in PRIVATE:
            raise AttributeError(name)
        return _get(name)


@functools.cache
def _find(name: str) -> Any | None:
    """None if it has gone, or no longer has the shape that we rely on."""
    private = PRIVATE[name]
    try:
        found = getattr(importlib.import_module(f"inspect_ai.{private.module}"), name)
    except (ImportError, AttributeError):
        return None
    if (wanted := private.parameters.split()) and [*inspect.signature(found).parameters][: len(wanted)] != wanted:
        return None
    assigned = getattr(getattr(found.__init__, "__code__", None), "co_names", ())
    return found if {*dir(found), *assigned}.issuperset(private.members.split()) else None


def _get(name: str) -> Any:
    if (found := _find(name)) is None:
        raise HostError(_lost(name), FIX)
    return found


def _lost(name: str) -> str:
    version = importlib.metadata.version("inspect-ai")
    return f"Inspect {version} has changed or removed its private `{name}`, so {PRIVATE[name].without}."


def missing(*features: str) -> list[str]:
    """A sentence for each of these features that this Inspect cannot give."""
    lost = {each.without: _lost(name) for name, each in PRIVATE.items() if each.without in features and not _find(name)}
    return list(lost.values())


def require(*features: str) -> None:
    if lost := missing(*features):
        raise HostError(" ".join(lost), FIX)


def active_sample() -> "ActiveSample | None":
    """None outside a sample, and where Inspect has changed. Whoever relies on it says `missing(SAMPLES)`."""
    return _get("sample_active")() if _find("sample_active") and _find("ActiveSample") and _find("Transcript") else None


def lineage_of(sample: "ActiveSample") -> str:
    """What a task and its retries share."""
    return str((_find("stable_task_id_for_eval") or str)(sample.eval_id))


def end_in_error(sample: "ActiveSample", error: Exception) -> None:
    """Cancel the solver, whatever it catches, and have Inspect treat `error` as the sample's own."""
    sample.sentinel_failed(error)


def record(sample: "ActiveSample", event: Event) -> None:
    sample.transcript._event(event)


def checkpoint_paths() -> dict[str, list[str]] | None:
    """The folders that the running sample's checkpoints name, by service. None if it takes no checkpoints."""
    return dict(setup._config.sandbox_paths) if (setup := _checkpointer()) else None


def is_resumed() -> bool:
    """Whether the running sample starts from a checkpoint."""
    return bool((setup := _checkpointer()) and setup._resume_checkpoint)


def _checkpointer() -> Any | None:
    setup = getattr(active_sample(), "checkpointer", None)
    return setup if not missing(CHECKPOINTS) and isinstance(setup, _get("_CheckpointerSetup")) else None


def first_approver() -> str | None:
    """The registered name of the approver that the next tool call will meet first."""
    active = _get("_tool_approver").get()
    return next((registry_info(each).name for _, each in active._matchers), None) if active else None


def arguments_of(made: object) -> dict[str, Any] | None:
    """What a registered tool, solver or scorer was made with. None for any other object."""
    registry_params = _get("registry_params")
    try:
        registry_info(made)
        return dict(registry_params(made))
    except ValueError:
        return None


def find_provider(kind: str) -> type[SandboxEnvironment]:
    try:
        provider: type[SandboxEnvironment] = _get("registry_find_sandboxenv")(kind)
    except ValueError as error:
        raise InputError(f"--sandbox: {error}", "Name a provider that Inspect knows, such as docker.") from None
    return provider


class _PlainRefusalError(Exception):
    """Stands in for Inspect's own. It says the same, below a traceback."""


def refusal_type() -> type[Exception]:
    """The error that Inspect shows without a traceback."""
    return _find("PrerequisiteError") or _PlainRefusalError


def task_being_resolved() -> Task | None:
    """The task for which Inspect is asking a provider's `config_files()`, which it does not pass."""
    asker = getattr(_find("resolve_task_sandbox"), "__code__", None)
    frame = sys._getframe().f_back
    while frame and frame.f_code is not asker:
        frame = frame.f_back
    task = frame.f_locals.get("task") if frame else None
    return task if isinstance(task, Task) else None


@dataclass(frozen=True)
class RunningTask:
    task: Task
    spec: EvalSpec
    folder: Path  # of its source
    is_retry: bool
    earlier: str | list[EvalSample]  # the log that it retries, or that log's samples


def running_task() -> RunningTask | None:
    """The task for which Inspect is calling the provider. A hook would be announced to those who use no cell."""
    if missing(TASKS):
        return None
    kind, frame = _get("TaskRunOptions"), sys._getframe().f_back
    while frame:
        is_there = frame.f_globals.get("__name__") == kind.__module__
        if is_there and isinstance(options := frame.f_locals.get("options"), kind):
            source, spec = options.sample_source, options.logger.eval
            earlier = source.seed.source if source and source.seed else []
            is_retry = bool(source and source.prior_created)
            return RunningTask(options.task, spec, _folder_of(options.task, spec), is_retry, earlier)
        frame = frame.f_back
    return None


def _folder_of(task: Task, spec: EvalSpec) -> Path:
    """Inspect gives a packaged task the working directory."""
    name = spec.task_registry_name
    maker = _get("registry_lookup")("task", name) if name and not spec.task_file else None
    file = getattr(inspect.getmodule(maker), "__file__", None) if maker else None
    return Path(file).parent if file else Path(_get("task_run_dir")(task))
