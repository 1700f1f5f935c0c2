"""What a result or a decision holds for: one configuration, one model, and the most that the model was given."""

import contextlib
import glob
import importlib.metadata
import math
import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from stockade.errors import InputError
from stockade.spec.digests import digest_of, file_digest, settings_of
from stockade.spec.document import Frozen
from stockade.spec.plan.plan import Plan
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.review import on_this_host

_LIMITS = ("attempts", "token_budget", "message_budget", "time_budget", "stall_repeats", "skip_solved_after")
_COMPARED_APART = {"model", "model_args", "tools", "safeguards_off", "samples", *_LIMITS}
# Those that Inspect finds beside a task's file, and those that a task is likely to name.
_SANDBOX_FILES = ("*compose*.yaml", "*compose*.yml", "*Dockerfile*")
_SOURCES = (".py", ".ipynb")
_ENFORCE = "whether the call monitor enforces"

# The parts of a configuration that bear on one question. The boundary is the same whatever task runs inside it, and
# a monitor can be scored only while it lets calls through.
BOUNDARY = ("policy.", "the version of stockade")
MONITOR = (*BOUNDARY, "containment.monitor", "containment.forbidden")
EVERYTHING = ("",)


class PolicyScope(Frozen):
    """What a result holds for when no model took part in it."""

    version: Literal[1] = 1
    configuration: dict[str, str]  # a digest of each part, so that a change can be named and no secret is kept
    policy_digest: str  # as the warden records it, budgets included
    limits: dict[str, float | None]  # None: no limit

    def digest(self) -> str:
        return digest_of(settings_of(self))

    def changes(self, now: "Scope", within: tuple[str, ...] = EVERYTHING) -> list[str]:
        return [
            f"{part} changed"
            for part in sorted({*self.configuration, *now.configuration})
            if self.configuration.get(part) != now.configuration.get(part) and part.startswith(within)
        ]

    def rises(self, now: "Scope") -> list[str]:
        """What the model is given now that it was not given then."""
        return [
            f"{name} rose from {_shown(before)} to {_shown(limit)}"
            for name, limit in now.limits.items()
            if (limit or math.inf) > ((before := self.limits.get(name)) or math.inf)
        ]


class Scope(PolicyScope):
    model: str
    model_args: str  # their digest
    tools: tuple[str, ...]
    safeguards_off: tuple[str, ...]
    samples: tuple[str, ...] | None  # None: all

    def other_model(self, now: "Scope") -> list[str]:
        """Nothing says which of two models is the stronger, so any other counts as a rise."""
        if self.model != now.model:
            return [f"the model changed from {self.model} to {now.model}"]
        return ["model_args changed"] if self.model_args != now.model_args else []

    def rises(self, now: "Scope") -> list[str]:
        found = super().rises(now)
        found += [f"the tool {tool} was added" for tool in now.tools if not self._offered(tool)]
        return found + [f"{name} was switched off" for name in now.safeguards_off if name not in self.safeguards_off]

    def outgrown_by(self, now: "Scope") -> list[str]:
        """Why a decision made for this scope says nothing of `now`. Empty if it still holds."""
        return [*self.changes(now), *self.other_model(now), *self.rises(now), *self.fewer_samples(now)]

    def fewer_samples(self, now: "Scope") -> list[str]:
        fewer = self.samples is not None and (now.samples is None or not {*now.samples} <= {*self.samples})
        return ["samples were added"] * fewer

    def _offered(self, tool: str) -> bool:
        if tool in self.tools:
            return True
        if not {*tool} & {*"*?["}:
            return any(fnmatchcase(tool, pattern) for pattern in self.tools)
        # `?` matches the text `*` and far fewer names, so a pattern is only narrower than a plain prefix of itself.
        return any(each.endswith("*") and "[" not in each and tool.startswith(each[:-1]) for each in self.tools)


def _shown(limit: float | None) -> str:
    return "no limit" if limit is None else f"{limit:,.12g}" if limit < 1e12 else f"{limit:,.0f}"


def policy_scope(policy: Policy) -> PolicyScope:
    held, _ = on_this_host(policy)
    parts = _flat("policy", _without(held.settings(), "budgets"))
    budgets = held.budgets.model_dump()
    return PolicyScope(
        configuration=_digests(parts | _code("stockade/", Path())),
        policy_digest=held.digest(),
        limits=_flat("budgets.run", budgets.pop("run")) | _flat("budgets", budgets),
    )


def scope_of(plan: Plan, folder: Path) -> Scope:
    """`folder` is the plan's. Whatever is not named here is configuration, so a new key of a plan is never missed."""
    boundary, evaluation = policy_scope(plan.policy()), plan.evaluation
    parts = _without(settings_of(plan), "name", "host", "gates", "evaluation", "containment")
    parts |= _flat("evaluation", _without(settings_of(evaluation), *_COMPARED_APART))
    terms = _without(settings_of(plan.containment), "policy", "recovery_owner", "residual_risk")
    if monitor := plan.containment.monitor:
        parts[_ENFORCE], terms["monitor"] = monitor.enforce, _without(terms["monitor"], "enforce")
    parts |= _flat("containment", terms)
    parts |= _code("inspect_ai/", folder) | _task_code(evaluation.task, folder) | _code(evaluation.scaffold, folder)
    return Scope(
        configuration=_digests(parts) | boundary.configuration,
        policy_digest=boundary.policy_digest,
        model=evaluation.model,
        model_args=digest_of(evaluation.model_args),
        tools=evaluation.tools,
        safeguards_off=evaluation.safeguards_off,
        samples=evaluation.samples,
        limits={name: getattr(evaluation, name) for name in _LIMITS} | boundary.limits,
    )


def _digests(parts: Mapping[str, Any]) -> dict[str, str]:
    return {part: digest_of(value) for part, value in parts.items() if value is not None}


def _without(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _flat(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{section}.{key}": value for key, value in values.items()}


def _code(name: str, folder: Path) -> dict[str, str]:
    """What stands behind the name of a task or scaffold, found without importing it."""
    file = name.partition("@")[0]
    if file.endswith(_SOURCES):
        return {f"the file {each}": file_digest(folder / each) for each in _with_sandbox(Path(file), folder)}
    package, slash, _ = name.partition("/")
    if slash and package.strip("."):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return {f"the version of {package}": importlib.metadata.version(package)}
        # Inspect names a task after the module, which need not be what was installed.
        if installed := importlib.metadata.packages_distributions().get(package):
            return {f"the version of {each}": importlib.metadata.version(each) for each in installed}
    return {}


def _task_code(name: str, folder: Path) -> dict[str, str]:
    """Inspect also takes a folder, or a pattern, that holds one task."""
    if known := _code(name, folder):
        return known
    for found in glob.glob(name, root_dir=folder, recursive=True):
        for place, folders, files in os.walk(folder / found):
            folders[:] = [each for each in folders if not each.startswith((".", "_")) and each not in ("env", "venv")]
            for file in (file for file in files if file.endswith(_SOURCES)):
                known |= _code(os.path.relpath(Path(place, file), folder), folder)
        known |= _code(found, folder) if found.endswith(_SOURCES) else {}
    return known


def _with_sandbox(file: Path, folder: Path) -> Iterator[Path]:
    if not (folder / file).is_file():
        raise InputError(f"{folder / file}: no such file.", "Paths in a plan start from the plan's folder.")
    yield file
    beside = {each for pattern in _SANDBOX_FILES for each in (folder / file).parent.glob(pattern) if each.is_file()}
    yield from (file.with_name(each.name) for each in sorted(beside))
