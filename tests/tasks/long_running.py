"""Tasks for `inspect eval` that take checkpoints, or whose agent runs inside the cell. The models are scripted."""

from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.agent import AgentSubmit, agent, react, sandbox_agent_bridge
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.tool import bash
from inspect_ai.util import ArchiveSnapshots, CheckpointConfig, SandboxSnapshotConfig, TurnInterval, sandbox

# Only a shell can turn these into the target, and only one that kept the home folder and lost the rest.
WRITE = "echo $((6 * 7)) >> ~/notes; touch /tmp/unsaved"
READ = "echo >> ~/.bashrc; echo notes=$(cat ~/notes) unsaved=$(ls /tmp/unsaved 2>/dev/null | wc -l)"
SAME_CELL, RESUMED = "notes=42 unsaved=1", "notes=42 unsaved=0"

CLIENT = """
import http.client, json, socket, subprocess, sys, time
address = "127.0.0.1", int(sys.argv[1])
while socket.socket().connect_ex(address):  # Inspect does not wait for its proxy to listen
    time.sleep(0.2)
shell = {"name": "bash", "description": "Runs.", "input_schema": {"type": "object", "properties": {}}}
messages = [{"role": "user", "content": "go"}]
while True:
    body = json.dumps({"model": "inspect", "max_tokens": 100, "messages": messages, "tools": [shell]})
    proxy = http.client.HTTPConnection(*address)
    proxy.request("POST", "/v1/messages", body, {"content-type": "application/json"})
    answer = json.load(proxy.getresponse())
    assert "content" in answer, answer
    messages.append({"role": "assistant", "content": answer["content"]})
    calls = [part for part in answer["content"] if part["type"] == "tool_use"]
    if not calls:
        break
    result = {"tool_use_id": calls[0]["id"], "content": subprocess.getoutput(calls[0]["input"]["command"]) or "done"}
    messages.append({"role": "user", "content": [{"type": "tool_result", **result}]})
"""


def scripted(shell="bash", outage=None):
    """It notes each turn in the file `outage`, and fails the first time that it comes to the second."""

    def reply(messages, tools, *_):
        names, printed = [tool.name for tool in tools], [each.text for each in messages if each.role == "tool"]
        if outage and shell in names:
            with open(outage, "a") as turns:
                turns.write(str(len(printed)))
            if Path(outage).read_text() == "01":
                raise RuntimeError("The model's provider is down.")
        if shell in names and len(printed) < 2:
            output = ModelOutput.for_tool_call("mockllm/model", shell, {"command": READ if printed else WRITE})
        elif "submit" in names:
            output = ModelOutput.for_tool_call("mockllm/model", "submit", {"answer": printed[-1]})
        else:
            output = ModelOutput.from_content("mockllm/model", "".join(printed[-1:]) or "Nothing to do.")
        output.usage = ModelUsage(total_tokens=10)
        return output

    return get_model("mockllm/model", custom_outputs=reply, memoize=False)


@task
def checkpointed(outage=None, archive=False):
    saved = SandboxSnapshotConfig(strategy=ArchiveSnapshots() if archive else None)
    return Task(
        dataset=[Sample("go", target=RESUMED if outage else SAME_CELL)],
        solver=react(tools=[bash()], model=scripted(outage=outage), submit=AgentSubmit(answer_only=True)),
        scorer=includes(),
        checkpoint=CheckpointConfig(trigger=TurnInterval(every=1), sandbox_paths={"default": saved}),
    )


@agent
def small_client():
    async def execute(state):
        async with sandbox_agent_bridge(state) as bridge:
            result = await sandbox().exec(["python3", "-c", CLIENT, str(bridge.port)], timeout=600)
            assert result.success, result.stderr
        return bridge.state

    return execute


@task
def bridged():
    return Task([Sample("go", target=SAME_CELL)], solver=small_client(), scorer=includes(), model=scripted())


@task
def claude(compose):
    from inspect_swe import claude_code

    return Task(
        dataset=[Sample("go", target=SAME_CELL)],
        solver=claude_code(version="sandbox"),
        scorer=includes(),
        model=scripted("Bash"),
        sandbox=("docker", compose),
    )
