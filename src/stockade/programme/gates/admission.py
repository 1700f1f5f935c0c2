"""Whether a plan's gates let it run, and what its log and evidence are told of them."""

import getpass
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stockade.errors import InputError
from stockade.programme.gates.records import Override, folder_of, keep, sealed
from stockade.programme.gates.signers import sign_offs
from stockade.programme.gates.status import phase_status
from stockade.spec.document import parse
from stockade.spec.host_note import HostCheck
from stockade.spec.plan.gates import GATES_KEY
from stockade.spec.plan.plan import Plan
from stockade.spec.plan.scope import scope_of
from stockade.spec.policy.review import on_this_host


@dataclass(frozen=True)
class Admission:
    metadata: dict[str, Any]  # for the log
    conditions: dict[str, Any]  # for the evidence, where they bind the log to its scope
    notice: str | None = None
    checks: tuple[HostCheck, ...] = ()


def admit(plan_path: Path, plan: Plan, reason: str | None = None, by: str | None = None) -> Admission:
    """Refuse the plan unless each gate that it requires is a current and signed pass, or `reason` overrides it."""
    if by is not None and reason is None:
        raise InputError("--by names who overrides a gate.", "Add --override REASON, or leave it out.")
    scope = scope_of(plan, plan_path.parent)
    statuses = [phase_status(plan_path, phase, scope, plan.gates) for phase in dict.fromkeys(plan.gates.require)]
    closed = {each.phase: f"{each.state}: {each.detail}" for each in statuses if each.state != "pass"}
    signers = sign_offs(plan_path, plan, statuses)
    if unsigned := "; ".join(f"{each.name} ({each.detail})" for each in signers if not each.signed):
        closed = {each.phase: closed.get(each.phase, f"not signed by {unsigned}") for each in statuses}
    required = {each.phase: {"state": each.state, "record": each.digest} for each in statuses}
    signed = {each.name: each.fingerprint for each in signers if each.signed}
    document, summary, notice = None, None, None
    if closed and reason is None:
        shown = shlex.quote(os.path.relpath(plan_path))
        raise InputError(
            f"{shown} requires gates that are not a current pass. Nothing was started."
            + "".join(f"\n  {phase}: {why}" for phase, why in closed.items()),
            f"`stockade gate {shown}` decides again, and says what would close each. "
            "To run before they pass, add --override REASON: your name and the reason are sealed into the log.",
        )
    if closed:
        stated = {"plan": plan.name, "by": _user() if by is None else by, "reason": reason, "overridden": closed}
        override = parse(Override, stated | {"scope": scope}, "--override")
        document = sealed(override)
        digest = document["seal"]["digest"]
        keep(document, path := folder_of(plan_path) / f"override-{digest[7:19]}.json")
        summary = {"by": override.by, "reason": override.reason, "gates": list(closed), "record": digest}
        notice = f"{override.by} overrides {', '.join(closed)}: {override.reason} (sealed in {path})"
    elif reason is not None:
        notice = "No required gate is closed, so no override was recorded."
    elif statuses and on_this_host(plan.policy())[0].isolation == "auto":
        notice = (
            "With `isolation: auto`, the gates do not notice if this host now chooses a weaker one. Name the isolation."
        )
    boundary = next((each.decision for each in statuses if each.phase == "boundary"), None)
    return Admission(
        {GATES_KEY: {"version": 1, "scope": scope.model_dump(mode="json"), "required": required, "override": document}},
        {"gates": {"scope": scope.digest(), "required": required, "override": summary, "signed": signed}},
        notice,
        (HostCheck("assured", boundary.hosts),) if boundary and "boundary" not in closed else (),
    )


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"
