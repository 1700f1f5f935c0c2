"""Sees that `--sandbox stockade` runs a task on the configuration that Docker would have been given.

Inspect looks for a provider's `config_files()` beside the task, and a hit beats the configuration that the task named.
Listing none is no cure: only that search knows the task's folder, so a file that the task left unnamed would be lost.
The list therefore has to depend on the task, which Inspect does not pass. tests/core/test_task_config.py fails if it
can no longer be found.
"""

import os
import sys

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.util import SandboxEnvironmentSpec
from inspect_ai.util._sandbox.compose import is_docker_compatible_config

from stockade.errors import InputError
from stockade.inputs.compose.project import CONFIG_FILES


def files_to_look_for() -> list[str]:
    task = _task_being_resolved()
    if task is None or task.sandbox is None:
        return list(CONFIG_FILES)
    if is_docker_compatible_config(task.sandbox.config):
        return []  # so Inspect carries it over
    if named := _unrecognised(task.sandbox):
        return [named, os.path.abspath(named)]  # beside the task, or else where Inspect was launched
    return list(CONFIG_FILES)


def refuse_if_dropped(sample: Sample) -> None:
    """Inspect only warns as it drops a sample's own file, and the sample would be scored in another environment."""
    if sample.sandbox and (named := _unrecognised(sample.sandbox)):
        raise InputError(
            f"The sample names {named}, and Inspect passes a file of such a name to no sandbox but Docker.",
            "Give it a name that ends in `-compose.yaml`, or give the sample the sandbox type `stockade`.",
        )


def _unrecognised(sandbox: SandboxEnvironmentSpec) -> str | None:
    """Docker takes a compose file of any name, but Inspect carries only some names from one provider to another."""
    is_dockers = sandbox.type == "docker" and isinstance(sandbox.config, str)
    return sandbox.config if is_dockers and not is_docker_compatible_config(sandbox.config) else None


def _task_being_resolved() -> Task | None:
    frame = sys._getframe().f_back
    while frame and frame.f_code.co_name != "resolve_task_sandbox":
        frame = frame.f_back
    task = frame.f_locals.get("task") if frame else None
    return task if isinstance(task, Task) else None
