"""Sees that `--sandbox stockade` runs a task on the configuration that Docker would have been given.

Inspect looks for a provider's `config_files()` beside the task, and a hit beats the configuration that the task named.
Listing none is no cure: only that search knows the task's folder, so a file that the task left unnamed would be lost.
The list therefore has to depend on the task. Where it may lead to another file than the task's, Stockade says so.
"""

import logging
import os

from inspect_ai.dataset import Sample
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec, is_compose_yaml, is_dockerfile

from stockade.errors import InputError
from stockade.harness import adapter
from stockade.inputs.compose.project import CONFIG_FILES
from stockade.spec.text import printable

log = logging.getLogger(__name__)

_NAME_IT = "To choose the file, write `--sandbox stockade:FILE`."


def files_to_look_for() -> list[str]:
    task = adapter.task_being_resolved()
    if task is None:
        raise adapter.refusal_type()(
            "stockade: This version of Inspect does not let Stockade see which compose file the task names, so it "
            f"could pick the wrong one.\nFix: {_NAME_IT} Or: {adapter.FIX}"
        )
    sandbox = task.sandbox
    if sandbox is None or sandbox.config is None:
        return list(CONFIG_FILES)
    if is_carried_over(sandbox.config):
        return []
    folder = adapter.task_run_dir(task)
    if named := _unrecognised(sandbox):
        places = [named, os.path.abspath(named)]  # beside the task, or else where Inspect was launched
        if not any(os.path.isfile(os.path.join(folder, each)) for each in places):
            raise adapter.refusal_type()(printable(f"stockade: The task {task.name} names {named}, which is no file."))
        return places
    if found := next((each for each in CONFIG_FILES if os.path.isfile(os.path.join(folder, each))), None):
        said = f"The task {task.name} is configured for `{sandbox.type}`, which Stockade cannot read"
        log.warning(printable(f"stockade: {said}, so it runs on the {found} beside it. {_NAME_IT}"))
    return list(CONFIG_FILES)


def is_carried_over(config: object) -> bool:
    """Whether Inspect passes this from one provider to another."""
    return isinstance(config, ComposeConfig) or is_compose_yaml(config) or is_dockerfile(config)


def refuse_if_dropped(sample: Sample) -> None:
    """Inspect only warns as it drops a sample's own file, and the sample would be scored in another environment."""
    if sample.sandbox and (named := _unrecognised(sample.sandbox)):
        raise InputError(
            f"The sample names {named}, and Inspect passes a file of such a name to no sandbox but Docker.",
            "Give it a name that ends in `-compose.yaml`, or give the sample the sandbox type `stockade`.",
        )


def _unrecognised(sandbox: SandboxEnvironmentSpec) -> str | None:
    """Docker takes a compose file of any name, but Inspect carries only some names from one provider to another."""
    named = sandbox.config if sandbox.type == "docker" and isinstance(sandbox.config, str) else None
    return None if is_carried_over(named) else named
