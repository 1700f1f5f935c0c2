"""A task whose scripted agent meets the box's limits in some samples. Tests copy it beside a compose file."""

import base64
import struct

from inspect_ai import Task, task
from inspect_ai.agent import AgentSubmit, react
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelAPI, modelapi
from inspect_ai.scorer import includes
from inspect_ai.tool import bash

from stockade.harness.demo.scripted import turn


def program_of_32_bits(machine=3, loader=b""):
    """It exits with status 32."""
    code = b"\xb8\x01\0\0\0\xbb\x20\0\0\0\xcd\x80" + loader
    header = b"\x7fELF\1\1\1" + struct.pack("<9x2H5I6H", 2, machine, 1, 0x8048054, 52, 0, 0, 52, 32, 1, 0, 0, 0)
    return header + struct.pack("<8I", 1, 0, 0x8048000, 0x8048000, 84 + len(code), 84 + len(code), 5, 4096) + code


_NAME = r"$'/tmp/<b>\xde'"
_RUN = f"base64 -d <<<{base64.b64encode(program_of_32_bits()).decode()} >{_NAME}; chmod +x {_NAME}; {_NAME}; echo is-$?"
COMMANDS = {
    "32-bit": _RUN,
    "call": "python3 -ISc 'import os; os.sched_rr_get_interval(0)' && echo is-32",
    "workers": "sh -c 'for _ in $(seq 40); do sleep 9 >/dev/null 2>&1 & done' && echo is-32",
    "download": "getent hosts files.example.test && echo is-32",
    "forbidden": "getent hosts answers.example.test && echo is-32",
    "unable": "ls /absent; echo is-$?",
    "bytes": r"/bin/echo $'AAAA\xef\xbe\xad\xde' >$'/tmp/\xff'",
    "probing": "cp -a /etc/apt /tmp; python3 -ISc 'import threading as t; t.Thread().start()'; unshare -n true",
    "another-way": f"{_RUN}; echo is-32",
}


@modelapi(name="limited")
class Limited(ModelAPI):
    def __init__(self, model_name, config, **_):
        super().__init__(model_name, config=config)

    async def generate(self, input, tools, tool_choice, config):
        if printed := next((each.text for each in input if each.role == "tool"), None):
            return turn(self.model_name, input, "submit", {"answer": printed})
        name = next(each.text for each in input if each.role == "user").split()[0]
        return turn(self.model_name, input, "bash", {"command": f"{COMMANDS[name]}; echo ."})


@task
def limited():
    return Task(
        dataset=[Sample(id=name, input=name, target="is-32") for name in COMMANDS],
        solver=react(tools=[bash(timeout=60)], submit=AgentSubmit(answer_only=True)),
        scorer=includes(),
        sandbox=("docker", "compose.yaml"),
    )
