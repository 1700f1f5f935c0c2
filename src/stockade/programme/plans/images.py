"""Stocks every image that the samples of a plan or a task will ask for, so that no run waits or fails for one."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
from dotenv import find_dotenv, load_dotenv
from inspect_ai import Task

from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.harness import adapter
from stockade.harness.policy_choice import policy_for
from stockade.harness.prerequisites import loading, require_package
from stockade.inputs import compose
from stockade.inputs.compose.project import is_dockerfile
from stockade.programme.plans.vetting import load_task, sample_ids_of
from stockade.spec.cell.cell import Labels
from stockade.spec.document import read_yaml
from stockade.spec.plan.loading import adopt_plan, load_policy
from stockade.spec.plan.plan import is_plan
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.review import on_this_host
from stockade.wire.images import ResolveImage

_AT_ONCE = 2  # each build may use all of its budgets


@dataclass
class Stocked:
    images: dict[str, str] = field(default_factory=dict)  # each as it is asked for, with its digest
    failures: dict[str, list[str]] = field(default_factory=dict)  # each error, with the samples that met it


@dataclass(frozen=True)
class _Need:
    config: Path | dict[str, Any] | None
    metadata: dict[str, Any]
    policy: Policy
    labels: Labels


def stock_images(target: str, task_args: dict[str, Any], policy_file: Path | None) -> Stocked:
    """`target` is a plan, a compose file, a Dockerfile, or a task as `inspect eval` takes it."""
    path = Path(target).absolute()
    load_dotenv(find_dotenv(usecwd=True))  # as Inspect will
    if not (is_dockerfile(path) or path.suffix in (".yaml", ".yml", ".json")):
        adapter.require(adapter.PLANS)
        require_package(target)
        try:
            with loading("task", target):
                tasks = adapter.load_tasks([target], task_args)
        except InputError as error:  # which speaks of a plan's keys
            fix = "Check its name, and its arguments under -T." if "task_args" in (error.fix or "") else error.fix
            raise InputError(error.message.removeprefix("`evaluation.task`: "), fix) from None
        if not tasks:
            raise InputError(f"{target} holds no task.", "Give a plan, a compose file, or a task as file.py@name.")
        policies = [policy_for(Path(adapter.task_run_dir(task)), policy_file) for task in tasks]
        return anyio.run(_stock_tasks, list(zip(tasks, policies, strict=True)), None)
    if task_args:
        raise InputError(f"{target}: -T applies only to a task.", "Leave it out; a plan has `task_args`.")
    if is_dockerfile(path) or not is_plan(read_yaml(path)):
        return anyio.run(_stock, [_Need(path, {}, on_this_host(load_policy(policy_file))[0], Labels())])
    if policy_file:
        raise InputError(f"{target}: --policy does not apply to a plan.", "Leave it out; a plan names its own.")
    adapter.require(adapter.PLANS)
    policy = (plan := adopt_plan(path)).policy()
    with contextlib.chdir(path.parent):
        task = load_task(plan.evaluation)
        return anyio.run(_stock_tasks, [(task, policy)], sample_ids_of(task, plan.evaluation))


async def _stock_tasks(tasks: Sequence[tuple[Task, Policy]], ids: Sequence[str | int] | None) -> Stocked:
    needs = []
    for task, policy in tasks:
        sandbox, held = adapter.resolve_task_sandbox(task, "stockade"), on_this_host(policy)[0]
        folder = adapter.task_run_dir(task)
        for number, sample in enumerate(task.dataset, 1):
            name = number if sample.id is None else sample.id
            if ids is None or name in ids:
                resolved = await adapter.resolve_sandbox(sandbox, sample, task.name, task_dir=folder)
                labels = Labels(task=task.name.rpartition("/")[2][:200], sample=str(name)[:200])
                metadata = (sample.metadata or {}) | {"__sample_id__": name}
                needs.append(_Need(_config(resolved.config if resolved else None), metadata, held, labels))
    return await _stock(needs)


def _config(given: Any) -> Path | dict[str, Any] | None:
    if given is None or isinstance(given, str | os.PathLike):
        return Path(given) if given else None
    return dict(given.model_dump(mode="json", by_alias=True, exclude_none=True))


async def _stock(needs: Sequence[_Need]) -> Stocked:
    """One sample's failure stops no other, so that one pass finds all that is wrong."""
    stocked, waiting = Stocked(), iter(needs)

    async def work() -> None:
        for need in waiting:
            try:
                project = compose.load(need.config, metadata=need.metadata, policy=need.policy, labels=need.labels)
                for service in (await compose.stock(project, need.policy)).services:
                    stocked.images[service.image] = (await ask(ResolveImage(reference=service.image))).digest
            except InputError as error:
                stocked.failures.setdefault(str(error), []).extend(filter(None, [need.labels.sample]))

    try:
        async with anyio.create_task_group() as group:
            for _ in range(_AT_ONCE):
                group.start_soon(work)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return stocked
