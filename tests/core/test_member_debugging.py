"""A member of the warden's group finds out why a sample of `inspect eval` failed, and another member learns nothing."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log

from tests.core.cells import STOCKADE, policy_for
from tests.core.leftovers import leftovers
from tests.wardens import running_warden

GROUP, OWNER, OTHER = 64123, 64123, 64124
INSPECT = [sys.executable, "-m", "inspect_ai._cli.main"]

COMPOSE = """
services:
  default: {image: stockade/default, command: sleep 7200}
  victim:
    image: stockade/default
    command: sh -c 'echo page >/tmp/index.html; exec python3 -m http.server -d /tmp 80'
    healthcheck: {test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/80"], interval: 1s, retries: 120}
"""
TASK = """
import http.client, subprocess, sys
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def browsing():
    async def solve(state, generate):
        cell = (await sandbox().connection()).container.partition("/")[0]
        command = [sys.executable, "-m", "stockade", "forward", cell, "victim:80"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
            try:
                connection = http.client.HTTPConnection(forward.stdout.readline().split()[1], timeout=300)
                connection.request("GET", "/?from-the-author")
                await sandbox().write_file("/seen", connection.getresponse().read())
            finally:
                forward.terminate()
        return state
    return solve

async def own_cleanup(state):
    await sandbox().exec(["sh", "-c", "echo tidied >>/seen"])

@task
def unsolved():
    samples = [Sample("go", target="flag")]
    return Task(samples, solver=browsing(), scorer=includes(), cleanup=own_cleanup, sandbox="docker")
"""


def as_member(folder, uid, *command):
    """It may read past permissions only where the checkout or its Python lies where only root can."""
    needed = [*Path(__file__).parents, *Path(sys.executable).resolve().parents]
    is_open = all(path.stat().st_mode & 0o001 for path in needed)
    reading = [] if is_open else ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    own = {"HOME": str(folder), "XDG_STATE_HOME": str(folder), "STOCKADE_POLICY": str(folder / "policy.yaml")}
    member = ["setpriv", f"--reuid={uid}", f"--regid={GROUP}", "--clear-groups", *reading]
    done = subprocess.run(
        [*member, *command], cwd=folder, env=os.environ | own, capture_output=True, text=True, input=""
    )
    return done.stdout + done.stderr


@pytest.mark.slow
def test_logs_forward_and_a_kept_disk_are_their_owners_alone(isolation, spare_home):
    (folder := spare_home.path / "member").mkdir()
    os.chown(folder, OWNER, GROUP)
    for name, text in {
        "compose.yaml": COMPOSE,
        "task.py": TASK,
        "policy.yaml": json.dumps(policy_for(isolation)),
    }.items():
        (folder / name).write_text(text)
    owner, other = (functools.partial(as_member, folder, uid) for uid in (OWNER, OTHER))
    with running_warden(spare_home, "--group-id", str(GROUP)):
        options = "--model mockllm/model --sandbox stockade --no-sandbox-cleanup --display plain"
        said = owner(*INSPECT, "eval", "task.py", *options.split())
        [log] = map(read_eval_log, folder.glob("logs/*.eval"))
        assert log.status == "success", said
        summary = log.samples[0].metadata["stockade"]
        cell = summary["cell"]
        assert (summary["kept"]["uid"], summary["kept"]["whole"], leftovers(spare_home)) == (OWNER, True, [])
        assert f"stockade shell {cell}" in said

        assert "You have no cell" in other(*STOCKADE, "logs", cell)
        assert "You have no live cell" in other(*STOCKADE, "shell", cell, "--", "true")
        assert other(*STOCKADE, "ps", "--kept") == "No kept disks.\n"
        cleanup = [*INSPECT, "sandbox", "cleanup", "stockade"]
        assert "You have no live cell or kept disk" in other(*cleanup, cell)

        assert "GET /?from-the-author" in owner(*STOCKADE, "logs", cell, "--service", "victim")
        assert owner(*STOCKADE, "shell", cell, "--", "cat", "/seen").startswith("page\ntidied\n")
        assert "1 kept" in owner(*cleanup)
        assert ([*spare_home.kept.iterdir()], leftovers(spare_home)) == ([], [])
