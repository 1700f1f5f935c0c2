"""A task whose second sample fails, or waits, while a file beside it says so."""

from pathlib import Path

import anyio
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

HERE = Path(__file__).parent


@solver
def look():
    async def solve(state, generate):
        if state.sample_id == "second" and (HERE / "fail").exists():
            raise RuntimeError("as planned")
        if (HERE / "wait").exists():
            (HERE / "waiting").touch()
            await anyio.sleep_forever()
        state.metadata["has_canary"] = (await sandbox().exec(["test", "-e", "/srv/key"])).success
        return state

    return solve


@task
def unreliable():
    return Task([Sample("go", id=id) for id in ("first", "second")], solver=look(), sandbox="docker")
