"""What is compared: a task as the command line or a plan gives it."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inspect_ai import Task, task_with
from inspect_ai.solver import SolverSpec

from stockade.client.known_hosts import refresh_note
from stockade.errors import InputError
from stockade.harness import adapter
from stockade.harness.prerequisites import loading, require_package
from stockade.inputs.compose.sources import located
from stockade.programme.plans.generation import generation_settings
from stockade.programme.plans.vetting import load_task
from stockade.spec.plan.loading import adopt_plan, load_policy
from stockade.spec.plan.scope import PolicyScope, policy_scope, scope_of
from stockade.spec.policy.policy import Policy
from stockade.spec.task_arguments import task_argument


@dataclass(frozen=True)
class Subject:
    load: Callable[[], Task]  # afresh for each run, since Inspect changes the task that it runs
    policy: Policy
    scope: PolicyScope
    model: str | None
    samples: Sequence[str] | None = None  # None: all
    options: dict[str, Any] = field(default_factory=dict)  # for Inspect's `eval`


def from_plan(path: Path) -> Subject:
    plan = adopt_plan(path)
    refresh_note()
    evaluation, scope = plan.evaluation, scope_of(plan, path.parent)

    def load() -> Task:
        with located(path), contextlib.chdir(path.parent):
            return load_task(evaluation)

    options = {
        **generation_settings(evaluation),
        "model_args": evaluation.model_args,
        "token_limit": evaluation.token_budget,
        "message_limit": evaluation.message_budget,
        "time_limit": math.ceil(evaluation.time_budget) if evaluation.time_budget else None,
    }
    held = PolicyScope(configuration=scope.configuration, policy_digest=scope.policy_digest, limits=scope.limits)
    return Subject(load, plan.policy(), held, evaluation.model, evaluation.samples, options)


def from_flags(name: str, pairs: Sequence[str], solver: str | None, policy_file: Path | None) -> Subject:
    arguments = dict(map(task_argument, pairs))

    def load() -> Task:
        try:
            return as_named()
        except InputError as error:  # which speaks of a plan's keys
            raise InputError(re.sub(r"^`evaluation\.\w+`: ", "", error.message), error.fix) from None

    def as_named() -> Task:
        require_package(name)
        with loading("task", name):
            tasks = adapter.load_tasks([name], arguments)
        if len(tasks) != 1:
            raise InputError(f"{name} holds {len(tasks)} tasks.", "Give a registered name, or file.py@name.")
        if not solver:
            return tasks[0]
        with loading("scaffold", solver):
            return task_with(tasks[0], solver=adapter.solver_from_spec(SolverSpec(solver, {}, {})))

    policy = load_policy(policy_file)
    refresh_note()
    return Subject(load, policy, policy_scope(policy), None)
