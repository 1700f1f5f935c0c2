"""All that a person needs in order to sign for a plan, taken from its sealed records."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stockade.assure.result import Advisory, Result
from stockade.evidence.seal import host_key
from stockade.programme.gates.records import RECEIPT_SUFFIX, Decision, Override, Receipt, folder_of, open_record
from stockade.programme.gates.signers import SignOff, sign_offs
from stockade.programme.gates.status import PhaseStatus, doubt_of, phase_status
from stockade.spec.document import parse
from stockade.spec.plan.gates import PHASES
from stockade.spec.plan.plan import Plan
from stockade.spec.plan.scope import scope_of


@dataclass(frozen=True)
class KnownOverride:
    record: str  # its digest, or its file's name if it does not verify
    by: str | None = None
    reason: str | None = None
    gates: tuple[str, ...] = ()
    time: str | None = None  # None: only a run's evidence tells of it
    state: str = "whole"
    problem: str | None = None


@dataclass(frozen=True)
class Overview:
    plan: Plan
    statuses: list[PhaseStatus]  # of every phase
    advisories: list[Advisory] | None  # None: no decision that verifies has read a result of assurance
    overrides: list[KnownOverride]
    signers: list[SignOff]
    key: str

    @property
    def deciding(self) -> list[PhaseStatus]:
        """The phases that the conclusion is about: the required ones, or all where none is."""
        return [each for each in self.statuses if each.phase in (self.plan.gates.require or PHASES)]

    def before_signing(self) -> "Overview":
        """As the page inside a new bundle shows it, since that page is part of what they will sign."""
        waiting = "`stockade evidence verify` says whether they have signed this bundle"
        return replace(self, signers=[replace(each, signed=False, detail=waiting) for each in self.signers])


def overview_of(plan_path: Path, plan: Plan, key: str | None = None) -> Overview:
    scope = scope_of(plan, plan_path.parent)
    statuses = [phase_status(plan_path, phase, scope, plan.gates, key) for phase in PHASES]
    decisions = {each.phase: each.decision for each in statuses if each.decision}
    overrides = {each.record: each for each in _overrides(plan_path, key)}
    for each in (each for decision in decisions.values() for each in decision.overrides):
        overrides.setdefault(each.record, KnownOverride(each.record, each.by, each.reason, each.gates))
    return Overview(
        plan=plan,
        statuses=statuses,
        advisories=_advisories(decisions.get("boundary"), plan_path.parent, key or host_key()),
        overrides=sorted(overrides.values(), key=lambda each: each.time or ""),
        signers=sign_offs(plan_path, plan, statuses, key),
        key=key or host_key(),
    )


def override_paths(plan_path: Path) -> list[Path]:
    """Twice overriding in the same words gives one name, so the first of the two records lies in `earlier`."""
    return sorted(path for path in folder_of(plan_path).rglob("override-*.json") if path.is_file())


def _overrides(plan_path: Path, key: str | None) -> Iterator[KnownOverride]:
    times: dict[str, list[str]] = {}
    for path in override_paths(plan_path):
        opened = open_record(path, key or host_key())
        if opened.stamp and isinstance(record := opened.record, Override):
            digest = opened.stamp.digest
            times.setdefault(digest, []).append(opened.stamp.time)
            yield KnownOverride(
                digest, record.by, record.reason, (*record.overridden,), ", ".join(sorted(times[digest]))
            )
        elif opened.state == "unsealed":  # unlike a decision, an override is never written without a seal
            yield KnownOverride(path.name, state="edited", problem="its seal was removed")
        elif not opened.stamp:
            state, problem = doubt_of(opened, key)
            yield KnownOverride(path.name, state=state, problem=problem)
        else:
            yield KnownOverride(path.name, state="edited", problem="another record was put in its place")


def _advisories(boundary: Decision | None, plan_folder: Path, key: str) -> list[Advisory] | None:
    paths = [plan_folder / each.path for each in boundary.inputs] if boundary else []
    paths = [path for path in paths if path.name.lower().endswith(RECEIPT_SUFFIX)]
    if not boundary or not paths:
        return None
    if boundary.advisories is not None:
        return list(boundary.advisories)
    # The record is of a release that left them out, but it names the results that hold them.
    raised: dict[Advisory, None] = {}
    for path in paths:
        if not path.is_file() or not isinstance(receipt := open_record(path, key).record, Receipt):
            return None
        raised |= dict.fromkeys(parse(Result, receipt.result, path).raised_advisories())
    return list(raised)
