"""A small evaluation whose scores depend on what its commands do in their cells."""

import time

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

from stockade.client.warden import ask
from stockade.wire.host import Ping

SCORES = {"right": "C", "wrong": "I"}


@solver
def summing(meanwhile):
    async def solve(state, generate):
        await sandbox().write_file("/tmp/sum", "echo $((6 * $(cat /tmp/given)))")
        await meanwhile(state)
        state.output.completion = (await sandbox().exec(["sh", "/tmp/sum"])).stdout
        return state

    return solve


async def _nothing(state):
    pass


def evaluate(folder, meanwhile=_nothing, names=tuple(SCORES), **options):
    given = {"right": "7", "wrong": "8"}
    samples = [Sample("go", id=name, target="42", files={"/tmp/given": given[name]}) for name in names]
    task = Task(samples, solver=summing(meanwhile), scorer=includes(), sandbox="docker")
    [log] = eval(task, "mockllm/model", sandbox="stockade", display="none", log_dir=str(folder / "logs"), **options)
    return log


def scores_of(log):
    return {sample.id: sample.scores["includes"].value for sample in log.samples if sample.scores}


def scores_far_and_near(round_trip_s, home, folder, monkeypatch):
    """On STOCKADE_HOST, which must really be that far away, and then on this machine."""

    async def is_far(state):
        began = time.monotonic()
        await ask(Ping())
        assert time.monotonic() - began >= round_trip_s

    there = scores_of(evaluate(folder, is_far))
    monkeypatch.delenv("STOCKADE_HOST")
    monkeypatch.setenv("STOCKADE_HOME", str(home.path))
    return there, scores_of(evaluate(folder))
