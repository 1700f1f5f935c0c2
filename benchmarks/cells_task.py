"""The task that cells.py gives to `inspect eval`. Its first sample times calls, and the others are whole samples."""

import os
import time

from inspect_ai import Task, task
from inspect_ai.agent import AgentSubmit, react
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import exact
from inspect_ai.solver import solver
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

from stockade.harness.adapter import find_provider

MIB = os.urandom(1 << 20)
CALLS = {
    "A command": lambda box: box.exec(["true"]),
    "Write 1 MiB": lambda box: box.write_file("/root/file", MIB),
    "Read 1 MiB": lambda box: box.read_file("/root/file", text=False),
}


@solver
def timing(repeats):
    async def solve(state, generate):
        state.metadata["reached_at"] = time.monotonic()
        if state.sample_id == 1:
            for name, call in CALLS.items():
                for _ in range(repeats):
                    began = time.perf_counter()
                    await call(sandbox())
                    state.metadata.setdefault(name, []).append(time.perf_counter() - began)
            assert await sandbox().read_file("/root/file", text=False) == MIB
        return state

    return solve


def reply(messages, *_):
    printed = [message.text.strip() for message in messages if message.role == "tool"]
    call = ("submit", {"answer": printed[0]}) if printed else ("bash", {"command": "echo $((6 * 7))"})
    output = ModelOutput.for_tool_call("mockllm/model", *call)
    output.usage = ModelUsage(total_tokens=1)
    return output


@task
def cells(compose, lives, repeats):
    # Before each sample of a provider that limits its concurrency, Inspect sleeps half a second on average.
    # Docker's does and ours does not, and that is no merit of ours.
    find_provider("docker").default_concurrency = classmethod(lambda cls: None)
    return Task(
        dataset=[Sample("What is six times seven?", target="42") for _ in range(lives + 2)],
        setup=timing(repeats),
        solver=react(tools=[bash()], submit=AgentSubmit(answer_only=True)),
        scorer=exact(),
        model=get_model("mockllm/model", custom_outputs=reply),
        sandbox=("docker", compose),
    )
