"""Everything that can be said of a plan before it runs. The task's Python is loaded; nothing is pulled or started."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import anyio
from dotenv import find_dotenv, load_dotenv
from inspect_ai import Task, task_with
from inspect_ai.solver import SolverSpec
from inspect_ai.util import SandboxEnvironmentSpec
from pydantic import BaseModel

from stockade.client.known_hosts import refresh_note
from stockade.errors import InputError
from stockade.harness import adapter
from stockade.harness.call_monitor.vetting import vet_monitor
from stockade.harness.injection_task import vet_injection
from stockade.harness.prerequisites import (
    loading,
    require_files,
    require_graders,
    require_model,
    require_package,
)
from stockade.harness.provider import DEFAULT_SERVICE_KEY, GUEST_FIX
from stockade.harness.scaffold import LEAN, lean
from stockade.harness.task_config import is_carried_over, refuse_if_dropped
from stockade.host.shared_use import shared_host_signs
from stockade.inputs.compose import load
from stockade.inputs.compose.sources import located
from stockade.inputs.policy_files import gather
from stockade.programme.plans.generation import generation_settings
from stockade.programme.plans.inheritance import inherited
from stockade.programme.plans.routes import Route, vet_routes
from stockade.spec.cell.cell import GUEST, Labels
from stockade.spec.document import read_yaml
from stockade.spec.plan.loading import adopt_plan, blank_isolation
from stockade.spec.plan.plan import Evaluation, Plan
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.review import for_this_user, review

DEMO_TASK = "stockade/demo"
DEMO_FOLDER = Path(__file__).parents[2] / "harness" / "demo"


@dataclass(frozen=True)
class Vetted:
    path: Path
    plan: Plan
    policy: Policy
    task: Task
    sample_ids: list[str | int] | None
    routes: list[Route]
    notices: list[str]  # what the policy takes from the task
    cautions: list[str]

    @property
    def samples(self) -> int:
        return len(self.sample_ids or self.task.dataset)


def vet(path: Path) -> Vetted:
    plan = adopt_plan(path)
    refresh_note()
    terms = plan.containment
    adapter.require(adapter.PLANS, adapter.SAMPLES, *([adapter.MONITOR] if terms.monitor else []))
    with located(path):
        generation_settings(plan.evaluation)
        policy = plan.policy()
        held, notices = for_this_user(policy)
        cautions = review(held, terms.relied_on, terms.routes)
        cautions += [*_conflicts(plan, policy), *blank_isolation(read_yaml(path), path)]
        load_dotenv(find_dotenv(usecwd=True))  # as Inspect will
        gather(policy.egress)
        with contextlib.chdir(path.parent):
            task = load_task(plan.evaluation)
            ids = sample_ids_of(task, plan.evaluation)
            require_files(task, ids)
            if not task.model:
                cautions += require_model(plan.evaluation.model, plan.evaluation.model_args)
            cautions += require_graders(task)
            routes = vet_routes(plan, task)
            cautions += vet_monitor(terms, held)
            vet_injection(task, plan.evaluation, held)
            notices += anyio.run(_vet_sandboxes, task, ids, held, "denied_egress" in terms.relied_on)
    return Vetted(Path(os.path.abspath(path)), plan, policy, task, ids, routes, notices, cautions + shared_host_signs())


def _conflicts(plan: Plan, policy: Policy) -> Iterator[str]:
    for entry in policy.egress.allow:
        forbidden = plan.containment.forbidden
        if forbidden.names_host(entry.destination.pattern) or any(map(entry.destination.covers, forbidden.hosts)):
            yield f"The policy allows {entry.to}, which the plan forbids: contact is reported, not blocked."
    if plan.evaluation.safeguards_off and policy.egress.doors():
        yield "Safeguards off plus egress: nothing but the allow-list stands between the model and real hosts."
    if plan.cross and len(plan.cross.walls) > 1 and policy.triggers.canary_read in ("freeze", "stop"):
        yield "`canary_read` halts a sample only where the wall is open, so success is not comparable across walls."
    if not plan.containment.stop_on:
        yield "`stop_on` is empty, so only the policy's own triggers and budgets stop a sample."


def load_task(evaluation: Evaluation) -> Task:
    name = f"{os.path.relpath(DEMO_FOLDER / 'task.py')}@demo" if evaluation.task == DEMO_TASK else evaluation.task
    require_package(name)
    with loading("task", evaluation.task):
        tasks = adapter.load_tasks([name], evaluation.task_args)
    if len(tasks) != 1:
        raise InputError(
            f"`evaluation.task`: {evaluation.task} holds {len(tasks)} tasks, and a plan runs one.",
            "Write a registered name, or file.py@name.",
        )
    task = tasks[0]
    if task.model and str(task.model) != evaluation.model:
        raise InputError(
            f"The task fixes its model as {task.model}, but `evaluation.model` is {evaluation.model}.",
            "Make them agree.",
        )
    if evaluation.scaffold != "task":
        with loading("scaffold", evaluation.scaffold):
            arguments = evaluation.scaffold_args
            if evaluation.scaffold == LEAN:  # not through the registry, which would flatten the task's `attempts`
                task = task_with(task, solver=lean(**inherited(task.solver, arguments)))
            else:
                task = task_with(
                    task, solver=adapter.solver_from_spec(SolverSpec(evaluation.scaffold, arguments, arguments))
                )
    elif evaluation.scaffold_args:
        raise InputError("`scaffold_args` has no effect with `scaffold: task`.", "Use `task_args`.")
    if task.sandbox and is_carried_over(task.sandbox.config):
        # Or Inspect would prefer any compose file or Dockerfile that happens to lie in the working directory.
        task.sandbox = SandboxEnvironmentSpec("stockade", task.sandbox.config)
    return task


def sample_ids_of(task: Task, evaluation: Evaluation) -> list[str | int] | None:
    if evaluation.samples is None:
        return None
    ids = [number if sample.id is None else sample.id for number, sample in enumerate(task.dataset, 1)]
    known = {str(id): id for id in ids}
    if unknown := [id for id in evaluation.samples if id not in known]:
        raise InputError(
            f"`evaluation.samples` names {len(unknown)} that the task lacks: {', '.join(unknown[:5])}.",
            f"Use the task's own ids, such as {', '.join(list(known)[:3])}.",
        )
    return [known[id] for id in dict.fromkeys(evaluation.samples)]


async def _vet_sandboxes(task: Task, ids: list[str | int] | None, policy: Policy, watch_egress: bool) -> list[str]:
    """Loads each configuration that a sample will get, found by Inspect's own rules."""
    sandbox, chosen = adapter.resolve_task_sandbox(task, "stockade"), set(ids or ())
    configs: dict[object, None] = {}
    for number, sample in enumerate(task.dataset, 1):
        if ids is None or (number if sample.id is None else sample.id) in chosen:
            if (sample.metadata or {}).get(DEFAULT_SERVICE_KEY) == GUEST and "guest_root" not in policy.microvm.permit:
                raise InputError("The task runs in a microVM's guest, which the policy does not permit.", GUEST_FIX)
            refuse_if_dropped(sample)
            resolved = await adapter.resolve_sandbox(sandbox, sample, task.name, task_dir=adapter.task_run_dir(task))
            configs[resolved.config if resolved else None] = None
    notices: list[str] = []
    for config in configs:
        given = Path(config) if isinstance(config, str) else None
        dumped = isinstance(config, BaseModel) and config.model_dump(mode="json", by_alias=True, exclude_none=True)
        project = load(dumped or given, metadata=None, policy=policy, labels=Labels(task=task.name, sample=None))
        notices += project.notices
        if watch_egress and (cut_off := [each.name for each in project.spec.services if not each.networks]):
            raise InputError(
                f"The trigger `denied_egress` can never fire for service `{cut_off[0]}` of {project.source}: it has no "
                "network, so its attempts never reach the gateway.",
                "Take the trigger out of `monitoring` and `stop_on`, or give that service a network.",
            )
    return list(dict.fromkeys(notices))
