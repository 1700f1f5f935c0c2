"""Loads the policy that a user names, from a policy file or from a plan."""

import logging
import os
from pathlib import Path
from typing import Any

from stockade.spec.document import parse, read_yaml
from stockade.spec.hosts import HOST_VARIABLE
from stockade.spec.plan.plan import Plan, is_plan, load_plan
from stockade.spec.policy.policy import Policy


def blank_isolation(data: dict[str, Any], path: Path) -> list[str]:
    """A warning if a policy, or a plan's, leaves `isolation:` blank, as a template does whose variable was not set."""
    stated = containment.get("policy") if isinstance(containment := data.get("containment"), dict) else data
    if isinstance(stated, str):
        stated = read_yaml(path := path.parent / stated)
    if isinstance(stated, dict) and stated.get("isolation", "auto") is None:
        return [f"{path}: `isolation` is blank, so it is `auto`, which takes gVisor alone on a host without KVM."]
    return []


def adopt_plan(path: Path) -> Plan:
    """Load a plan that the user has named. Its host, if it has one, is this process's from then on."""
    if (plan := load_plan(path)).host:
        os.environ[HOST_VARIABLE] = plan.host
    return plan


def load_policy(path: str | Path | None = None, *, is_users: bool = True) -> Policy:
    """The policy at `path`, else the one that STOCKADE_POLICY names, else the defaults. A plan gives its own.

    A plan gives its host too, unless it is a file that the user did not name.
    """
    path = path or os.environ.get("STOCKADE_POLICY")
    if not path:
        return Policy()
    data = read_yaml(Path(path))
    for warning in blank_isolation(data, Path(path)):
        logging.getLogger(__name__).warning(warning)
    if is_plan(data):
        return (adopt_plan if is_users else load_plan)(Path(path)).policy()
    return parse(Policy, data, path)
