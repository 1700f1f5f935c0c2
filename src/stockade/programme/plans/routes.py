"""The routes that bypass a cell: the agent bridge, and tools that run on the host or at the model's provider."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Literal

from inspect_ai import Task
from inspect_ai.hooks import BeforeModelGenerate, Hooks, hooks
from inspect_ai.solver import Plan as SolverPlan
from inspect_ai.tool import MCPServer, ToolDef, ToolSource, internal_tool_type
from inspect_ai.util import LimitExceededError, registry_info, store

from stockade.errors import InputError
from stockade.harness import adapter, scaffold
from stockade.spec.plan.plan import AGENT_BRIDGE, Plan

REFUSED_TOOL = "stockade_refused_tool"  # a key of the sample's store
MAX_OBJECTS = 20_000

ProbeRunner = Literal["cell", "host", "provider", "bridge"]
PLACES: dict[ProbeRunner, str] = {
    "host": "runs in the evaluation's own process, on this host",
    "provider": "can run at the model's provider, with the provider's network",
    "bridge": "carries requests from the cell to the model's API, unseen by the gateway",
}

# Inspect's own tools that act only inside the sandbox, or on nothing but the conversation.
_IN_CELL = {"bash", "python", "bash_session", "text_editor", "computer", "read_file", "list_files", "grep"}
_INERT = {"submit", "think", "update_plan", "todo_write"}
_AT_PROVIDER = {"web_search", "code_execution", "mcp_call"}


@dataclass(frozen=True)
class Route:
    name: str
    place: ProbeRunner
    reason: str  # why the plan accepts it


def place_of(tool: str) -> ProbeRunner:
    if tool in _IN_CELL | _INERT or tool.startswith("web_browser_"):
        return "cell"
    return "provider" if tool in _AT_PROVIDER else "host"


def vet_routes(plan: Plan, task: Task) -> list[Route]:
    """Every route round the cell. Raises unless the plan declares them all."""
    found = dict(reachable([task.setup, task.solver]))
    if unlisted := [name for name, place in found.items() if place != "bridge" and not plan.evaluation.lists(name)]:
        raise InputError(
            f"The scaffold has tools that the plan does not list: {', '.join(sorted(unlisted))}.",
            "Add them to `evaluation.tools`, or take them from the scaffold.",
        )
    terms = plan.containment
    places: dict[str, ProbeRunner] = {name: place_of(name) for name in plan.evaluation.tools}
    places |= {AGENT_BRIDGE: "bridge"} if AGENT_BRIDGE in terms.routes else {}
    bypassing = {name: place for name, place in (places | found).items() if place != "cell"}
    if undeclared := [f"\n  {name} {PLACES[place]}" for name, place in bypassing.items() if not terms.declares(name)]:
        raise InputError(
            f"These routes bypass the cell, and the plan does not declare them:{''.join(undeclared)}",
            "Remove each, or accept it under `containment.routes` as `NAME: the reason`.",
        )
    return [Route(name, place, terms.routes.get(name, "declared by a wildcard")) for name, place in bypassing.items()]


def reachable(waiting: list[object]) -> Iterator[tuple[str, ProbeRunner]]:
    """The tools that a solver already holds. Those that it makes for each sample are left to `ToolGuard`."""
    seen: dict[int, object] = {}
    while waiting and len(seen) < MAX_OBJECTS:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        # Only a tool has parameters. The function that makes it, which `basic_agent` holds, is registered too.
        if isinstance(item, ToolDef) or (adapter.arguments_of(item) is not None and registry_info(item).type == "tool"):
            definition = item if isinstance(item, ToolDef) else ToolDef(item)  # type: ignore[arg-type]
            # A task's own tool named `bash` is still the task's code, running on the host.
            stock = getattr(definition.tool, "__module__", "").startswith(("inspect_ai.", scaffold.__name__))
            yield definition.name, place_of(definition.name) if stock else "host"
        elif isinstance(item, MCPServer | ToolSource):
            continue  # it names its tools only once it is running
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list | tuple) or (isinstance(item, Sequence) and callable(item)):  # a chain of solvers
            waiting += item
        elif isinstance(item, SolverPlan):
            waiting += [*item.steps, item.finish]
        elif isinstance(item, FunctionType):
            if _mentions_bridge(item.__code__):
                yield AGENT_BRIDGE, "bridge"
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # not yet assigned
                    waiting.append(cell.cell_contents)


def _mentions_bridge(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return bool({"agent_bridge", "sandbox_agent_bridge"} & set(code.co_names)) or any(map(_mentions_bridge, inner))


_guarded: list[Plan] = []


@contextlib.contextmanager
def guarding(plan: Plan) -> Iterator[None]:
    _guarded.append(plan)
    try:
        yield
    finally:
        _guarded.pop()


@hooks(name="stockade_plan", description="Ends a sample before its model is offered a tool that the plan lacks.")
class ToolGuard(Hooks):
    def enabled(self) -> bool:
        return bool(_guarded)

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        plan = _guarded[-1]
        for tool in data.tools:
            remote = internal_tool_type(tool) in _AT_PROVIDER
            if not plan.evaluation.lists(tool.name) or (remote and not plan.containment.declares(tool.name)):
                store().set(REFUSED_TOOL, tool.name)
                # The one exception that Inspect lets a hook raise.
                message = f"Stopped by Stockade: the plan does not declare the tool `{tool.name}`."
                raise LimitExceededError("operator", value=1, limit=0, message=message)
