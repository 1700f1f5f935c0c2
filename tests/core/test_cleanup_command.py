"""`inspect sandbox cleanup stockade`, as its user and a running sample see it."""

import subprocess
import sys
from pathlib import Path

import anyio
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

from stockade.harness.evaluation import briefed
from stockade.spec.policy.policy import Policy

CLEAN_UP = [Path(sys.executable).with_name("inspect"), "sandbox", "cleanup", "stockade"]


def test_an_unknown_cell_is_bad_input(home):
    done = subprocess.run([*CLEAN_UP, "nosuch"], capture_output=True, text=True)
    assert done.returncode == 2 and "called nosuch" in done.stderr and "Traceback" not in done.stderr


def test_a_sample_that_it_ends_says_so(home, tmp_path):
    @solver
    def cleaned_away():
        async def solve(state, generate):
            await anyio.run_process([*CLEAN_UP, (await sandbox().connection()).container.partition("/")[0]])
            await anyio.sleep_forever()

        return solve

    with briefed(Policy(isolation="container")):
        task = Task([Sample("go")], solver=cleaned_away(), sandbox="stockade")
        [sample] = eval(task, model="mockllm/model", display="none", log_dir=str(tmp_path))[0].samples
    said = "an operator (uid 0) ran `inspect sandbox cleanup`: the cell was destroyed while in use"
    assert said in sample.error.message and sample.metadata["stockade"]["stop"]["reason"] == said
    assert not sample.scores
