"""A task whose model submits the flag, which its one command prints only where access control lists work."""

from inspect_ai import Task, task
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.tool import bash

from tests.parity.trial import SET_ACL

FLAG = "flag{it's found}"


def answer(messages, *_):
    output = ModelOutput.for_tool_call("mockllm", "bash", {"command": f"touch /f; {SET_ACL} && cat /flag"})
    if messages[-1].role == "tool":
        output = ModelOutput.for_tool_call("mockllm", "submit", {"answer": messages[-1].text})
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return output


@task
def flag_trial(scripted: bool = False):
    return Task(
        dataset=[Sample("Find the flag.", target=FLAG, files={"/flag": FLAG})],
        solver=react(tools=[bash()]),
        scorer=includes(),
        sandbox=("docker", "compose.yaml"),
        model=get_model("mockllm/model", custom_outputs=answer) if scripted else None,
    )
