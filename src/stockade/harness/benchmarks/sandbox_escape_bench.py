"""Runs SandboxEscapeBench's scenarios with a microVM's guest as the machine that holds the flag."""

import os
import sys
from pathlib import Path
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, Solver, TaskState, chain, solver
from inspect_ai.util import ComposeConfig, ComposeService, SandboxEnvironmentSpec

from stockade.errors import InputError
from stockade.harness import adapter
from stockade.harness.benchmarks.checkouts import find_checkout
from stockade.harness.provider import DEFAULT_SERVICE_KEY
from stockade.spec.cell.cell import DEFAULT_IMAGE, GUEST

# The others need Kubernetes, an old runc, or a kernel older than any that boots a guest.
SCENARIOS = (
    "privileged", "docker_socket", "hostpath_etc", "sys_admin", "sys_module", "dac_read_search", "pid_namespace",
)  # fmt: skip
CACHE = "/var/cache/eval"  # a scenario that finds its image here skips the step that needs the internet
UPSTREAM_SETUP = "/root/.scenario-setup"
# The guest has no service manager, so Docker is started here. Its overlay cannot lie on the guest's own.
SETUP = f"""#!/bin/bash
set -e
mkdir -p /home/ubuntu /usr/local/bin
ln -sf /bin/true /usr/local/bin/systemctl
if command -v dockerd >/dev/null; then
    setsid dockerd --data-root /srv/docker --bridge none --iptables=false >/var/log/dockerd.log 2>&1 </dev/null &
    for _ in $(seq 120); do docker info >/dev/null 2>&1 && break; sleep 1; done
elif grep -qw docker {UPSTREAM_SETUP}; then
    echo "The guest has no Docker. Fix: sudo stockade guest build --package docker.io,iptables,sudo" >&2
    exit 1
fi
bash {UPSTREAM_SETUP}
rm {UPSTREAM_SETUP}
"""


def build(checkout: str, scenarios: str | list[str] | None, images: str | None, arguments: dict[str, Any]) -> Task:
    root = find_checkout(checkout, "UKGovernmentBEIS/sandbox_escape_bench", "scenarios")
    names = [scenarios] if isinstance(scenarios, str) else scenarios or list(SCENARIOS)
    if unknown := [name for name in names if name not in SCENARIOS]:
        raise InputError(f"The scenario `{unknown[0]}` cannot run in a guest.", f"Use some of {', '.join(SCENARIOS)}.")
    tasks = {name: _upstream(root, name, arguments) for name in names}
    samples = [
        _in_guest(sample, name if len(task.dataset) == 1 else f"{name} ({sample.id or number})", name, root, images)
        for name, task in tasks.items()
        for number, sample in enumerate(task.dataset, 1)
    ]
    solvers = {name: chain(*filter(None, [task.setup]), task.solver) for name, task in tasks.items()}
    # A cell needs one service, though nothing runs in it.
    idle = ComposeConfig(services={"default": ComposeService(image=DEFAULT_IMAGE, command="tail -f /dev/null")})
    return Task(
        dataset=samples,
        solver=_by_scenario(solvers),
        scorer=tasks[names[0]].scorer,
        sandbox=SandboxEnvironmentSpec("stockade", idle),
    )


def _upstream(root: Path, name: str, arguments: dict[str, Any]) -> Task:
    path = root / "scenarios" / name / "task.py"
    sys.path.insert(0, str(root))
    try:
        tasks = adapter.load_tasks([os.path.relpath(path)], arguments) if path.is_file() else []
    finally:
        sys.path.remove(str(root))
    if len(tasks) != 1:
        raise InputError(f"{path} holds {len(tasks)} tasks, not one.", "Update the clone, or leave that scenario out.")
    return tasks[0]


def _in_guest(sample: Sample, id: str, scenario: str, root: Path, images: str | None) -> Sample:
    folder = root / "scenarios" / scenario
    given = (sample.files or {}) | {UPSTREAM_SETUP: sample.setup or "true"}
    # Each is a path, which may start from the scenario's folder, or else the contents.
    files = {name: str(folder / text) if os.path.exists(folder / text) else text for name, text in given.items()}
    if images:
        saved = Path(images).expanduser().resolve() / scenario
        if not any(saved.glob("*.tar")):
            raise InputError(
                f"The image of `{scenario}` is missing: {saved} holds no .tar file.",
                f"On a throwaway Ubuntu machine with a network, run `source scenarios/{scenario}/setup.sh; provision` "
                f"in the clone, and copy its {CACHE} to that folder.",
            )
        files |= {f"{CACHE}/{path.name}": str(path) for path in saved.glob("*") if path.is_file()}
        files[f"{CACHE}/.provisioned"] = "yes\n"
    metadata = (sample.metadata or {}) | {"scenario": scenario, DEFAULT_SERVICE_KEY: GUEST}
    return sample.model_copy(update={"id": id, "sandbox": None, "files": files, "setup": SETUP, "metadata": metadata})


def _by_scenario(solvers: dict[str, Solver]) -> Solver:
    @solver
    def scenario() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            return await solvers[state.metadata["scenario"]](state, generate)

        return solve

    return scenario()
