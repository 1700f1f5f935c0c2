"""Acts as a member of a warden's group, in a process of its own."""

import json
import sys
from pathlib import Path

import anyio

GROUP, MEMBER, OTHER_MEMBER = 64123, 64123, 64124

# All is imported first, since the checkout may lie where only root can read.
_SCRIPT = f"""
import anyio, anyio._backends._asyncio, importlib, json, os, sys
function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
os.chdir("/"); os.setgroups([]); os.setgid({GROUP}); os.setuid(int(sys.argv[3]))
print(json.dumps(anyio.run(function, *json.loads(sys.argv[4]))))
"""


async def as_member(function, *arguments, uid=MEMBER):
    """The result of a coroutine function at a test module's top level. It and the arguments travel as JSON."""
    argv = [sys.executable, "-c", _SCRIPT, function.__module__, function.__name__, str(uid), json.dumps(arguments)]
    done = await anyio.run_process(argv, cwd=Path(__file__).parents[1], check=False)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)
