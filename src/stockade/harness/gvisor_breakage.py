"""Gathers what is known, or was seen, of gVisor breaking a sample, for the policy's `if_gvisor_breaks` to act on."""

from collections.abc import Mapping
from typing import Any

from stockade.spec.cell.cell import CellSpec, Labels
from stockade.spec.cell.gvisor_limits import moved, reasons_to_move
from stockade.spec.policy.microvm import GVISOR_ISOLATIONS, overridden_isolation
from stockade.spec.policy.policy import Policy

_ADVICE = "If the task needs them, set `if_gvisor_breaks: vm`. `stockade doctor --tools` tries them on this host."
# For as long as the process lasts, since each of an eval-set's retries is another evaluation.
_seen: dict[tuple[str, str | None], str] = {}


def remember(labels: Labels, summary: Mapping[str, Any]) -> None:
    if summary.get("isolation") in GVISOR_ISOLATIONS:
        for limit in summary.get("limited_by", ()):
            if limit["kind"] in ("call", "program") and limit["reason"].startswith("gVisor"):
                _seen.setdefault((labels.task, labels.sample), f"In an earlier attempt, {limit['reason']}.")


def forget() -> None:
    _seen.clear()


def judged(
    spec: CellSpec, policy: Policy, isolation: str, labels: Labels | None, warnings: list[str]
) -> tuple[CellSpec, list[str]]:
    """The cell as the warden is to hear of it, and the notices. `warnings` are about its images."""
    advice = [f"{warning} {_ADVICE}" for warning in warnings]
    is_overridden = overridden_isolation(policy.overrides, labels, spec) if labels else policy.overrides
    if policy.if_gvisor_breaks == "warn" or is_overridden:  # or, before there is a sample, may yet be
        return spec, advice if labels or policy.if_gvisor_breaks == "warn" else []
    seen = [_seen[key]] if labels and (key := (labels.task, labels.sample)) in _seen else []
    spec = spec.model_copy(update={"gvisor_breaks": (*warnings, *seen)})
    return spec, moved(reasons_to_move(spec, policy, isolation))
