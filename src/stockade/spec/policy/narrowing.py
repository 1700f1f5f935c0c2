"""What a policy that travels with a task may say. A task's own files must not open doors."""

import operator
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel

from stockade.spec.policy.policy import Policy
from stockade.spec.policy.triggers import ACTIONS

BESIDE_TASK = "stockade.yaml"

_Rule = Callable[[Any, Any], bool]  # given the stated value and the default


def _always(stated: object, default: object) -> bool:
    return True


def _never(stated: object, default: object) -> bool:
    return False


# The first match decides. A key with none may not differ from its default, so a new key is closed until it is listed.
_NARROWS: dict[str, _Rule] = {
    "isolation": lambda stated, _: stated in ("gvisor", "nested"),
    "overrides": lambda stated, _: all(override.isolation == "nested" for override in stated),
    "if_gvisor_breaks": lambda stated, _: stated == "refuse",
    "*budgets.evidence": _never,  # less of it would hide what the agent did
    "budgets.*": operator.le,
    "build.budgets.*": operator.le,
    "egress.limits.*": operator.le,
    "canaries": _always,
    "forbidden.*": _always,
    "triggers.*": lambda stated, default: ACTIONS.index(stated) >= ACTIONS.index(default),
    "response.contacts": _always,
    "response.scoring_time": operator.le,
}


def widenings(policy: Policy) -> list[str]:
    """The keys that ask for more than the defaults give."""
    return list(_widened(policy, Policy(), ""))


def _widened(stated: BaseModel, defaults: BaseModel, prefix: str) -> Iterator[str]:
    for name, default in defaults:
        key, value = prefix + name, getattr(stated, name)
        if isinstance(default, BaseModel):
            yield from _widened(value, default, f"{key}.")
        elif value != default:
            narrows = next((rule for pattern, rule in _NARROWS.items() if fnmatchcase(key, pattern)), _never)
            if not narrows(value, default):
                yield key


def as_floor(policy: Policy) -> Policy:
    """`auto` gives gVisor or more, so a task that asks for gVisor does not lose the microVM round it."""
    return policy.model_copy(update={"isolation": "auto"}) if policy.isolation == "gvisor" else policy
