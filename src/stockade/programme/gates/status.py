"""How the last record of each phase stands to the plan as it is now."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stockade.evidence.seal import host_key
from stockade.programme.gates.records import Decision, Opened, altered_inputs, decision_path, open_record
from stockade.spec.host_note import named_identity
from stockade.spec.hosts import named_address
from stockade.spec.plan.gates import Gates, Phase
from stockade.spec.plan.scope import Scope

Doubt = Literal["edited", "unsealed", "unverified"]


@dataclass(frozen=True)
class PhaseStatus:
    phase: Phase
    state: Literal["pass", "fail", "gap", "stale", "missing"] | Doubt
    detail: str
    decision: Decision | None = None
    digest: str | None = None


def doubt_of(opened: Opened, key: str | None) -> tuple[Doubt, str]:
    """Of a record that is not whole. Away from its own host, and with no `key` given, that is no sign of an edit."""
    if opened.is_foreign and not key:
        return "unverified", f"{opened.problem}. Check it with `gate --verify --key` and that host's evidence.pub"
    return "unsealed" if opened.state == "unsealed" else "edited", str(opened.problem)


def phase_status(plan_path: Path, phase: Phase, now: Scope, gates: Gates, key: str | None = None) -> PhaseStatus:
    """`key` must have sealed the record. By default it is this host's."""
    path = decision_path(plan_path, phase)
    if not os.path.isfile(path):
        return PhaseStatus(phase, "missing", "no decision is recorded")
    opened = open_record(path, key or host_key())
    if not opened.stamp:
        return PhaseStatus(phase, *doubt_of(opened, key))
    decision, digest = opened.record, opened.stamp.digest
    if not isinstance(decision, Decision) or decision.phase != phase:
        return PhaseStatus(phase, "edited", "another record was put in its place")
    reasons = decision.scope.outgrown_by(now)
    reasons += [
        f"gates.{key} changed" for key, value in gates.criteria(phase).items() if decision.criteria.get(key) != value
    ]
    # With a key given, the reader is an auditor, and is about to run nothing anywhere.
    if phase == "boundary" and not key and (address := named_address()) and named_identity() not in decision.hosts:
        reasons += [f"{address.name}, as it is now, was not assured"] * (decision.outcome == "pass")
    # A change of plan does not turn a failure into something milder.
    if decision.outcome != "fail" and (reasons := reasons or list(altered_inputs(decision, plan_path.parent))[:3]):
        return PhaseStatus(phase, "stale", "; ".join(reasons), decision, digest)
    unmet = [check.observed for check in decision.checks if check.outcome == decision.outcome != "pass"]
    return PhaseStatus(phase, decision.outcome, unmet[0] if unmet else f"sealed {opened.stamp.time}", decision, digest)
