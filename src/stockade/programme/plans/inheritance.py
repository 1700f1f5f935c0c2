"""What `stockade/lean` keeps of the solver that it replaces."""

import inspect
from types import FunctionType
from typing import Any

from inspect_ai.agent import AgentAttempts
from inspect_ai.solver import Solver
from inspect_ai.util import registry_info

from stockade.errors import InputError
from stockade.harness import adapter
from stockade.programme.plans.routes import reachable

_SHELLS = {"bash", "python", "bash_session"}
_FIX = "Write `scaffold: task`, or move what the task needs into its `setup`."


def inherited(solver: Solver, own: dict[str, Any]) -> dict[str, Any]:
    """The lean agent's arguments, where the plan's `own` win. Raises if the task would lose a tool or a step."""
    try:
        name = registry_info(solver).name
    except ValueError:
        name = "a chain of steps"
    if name == "inspect_ai/generate":  # what a task has when it names no solver
        return own
    if name != "inspect_ai/react":
        raise InputError(f"The lean scaffold can stand in only for `react`, and the task's solver is {name}.", _FIX)
    given = adapter.arguments_of(solver) or {}
    if lost := [key for key in ("model", "approval", "review") if given.get(key)]:
        raise InputError(f"The task gives its agent its own `{lost[0]}`, which the lean scaffold would drop.", _FIX)
    # The registry knows a tool only by its name, and a task's own `bash` may run commands somewhere else.
    if own_tools := [tool for tool, place in reachable([solver]) if place != "cell"]:
        raise InputError(f"The task gives the model its own {own_tools[0]:.80}, which the lean scaffold lacks.", _FIX)
    kept: dict[str, Any] = {}
    for tool in given.get("tools") or ():
        tool_name = str(tool.get("name") if isinstance(tool, dict) else tool)
        if tool_name not in _SHELLS | {"think"}:
            raise InputError(f"The task gives the model {tool_name:.80}, which the lean scaffold lacks.", _FIX)
        stated = tool.get("params", {}) if isinstance(tool, dict) else {}
        kept = {key: stated[key] for key in ("timeout", "user", "sandbox") if stated.get(key)} | kept
    prompt = given.get("prompt")
    kept["instructions"] = prompt[0] if isinstance(prompt, list) else prompt
    kept["attempts"] = _attempts(solver) or 1
    return kept | own


def _attempts(solver: Solver) -> AgentAttempts | None:
    """From the agent itself, since the registry keeps only the name of the function that judges an attempt."""
    waiting: list[object] = [solver]
    for item in waiting:
        if isinstance(item, AgentAttempts):
            return item
        if isinstance(item, FunctionType):
            held = inspect.getclosurevars(item).nonlocals.values()
            waiting += [each for each in held if not any(each is seen for seen in waiting)]
    return None
