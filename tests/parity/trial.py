"""A task with a sample of each kind. Its model runs the sample's command, and the scorer looks for what that made."""

from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

# An access control list that says no more than the mode does, but for one more reader.
ACL = "0200000001000600ffffffff02000400e803000004000400ffffffff10000400ffffffff20000400ffffffff"
SET_ACL = f"""python3 -c 'import os; os.setxattr("/f", "system.posix_acl_access", bytes.fromhex("{ACL}"))'"""
COMMANDS = {"plain": "touch /solved", "acl [1]": f"touch /f; {SET_ACL} && touch /solved", "moody": "touch /solved"}


def answer(messages, *_):
    script = ["date +%N", messages[0].text]
    turn = sum(message.role == "tool" for message in messages)
    output = ModelOutput.from_content("mockllm", "Done.")
    if turn < len(script):
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": script[turn]})
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return output


@scorer(metrics=[accuracy()])
def made_the_file():
    async def score(state, target):
        solved = (await sandbox().exec(["test", "-e", "/solved"])).success
        if state.sample_id == "moody" and Path("sulk").exists():
            Path("sulk").unlink()
            solved = False
        return Score(value="C" if solved else "I")

    return score


@task
def trial(scripted: bool = False):
    return Task(
        dataset=[Sample(command, id=name) for name, command in COMMANDS.items()],
        solver=[use_tools(bash()), generate()],
        scorer=made_the_file(),
        sandbox=("docker", "compose.yaml"),
        model=get_model("mockllm/model", custom_outputs=answer) if scripted else None,
    )
