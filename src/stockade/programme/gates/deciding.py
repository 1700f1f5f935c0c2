"""Turns a phase's checks into its decision, and seals it."""

import os
from pathlib import Path

from stockade.errors import HostError, InputError
from stockade.evidence.seal import replace_file
from stockade.programme.gates.boundary import SOLUTION_POLICY
from stockade.programme.gates.case import Case, listed
from stockade.programme.gates.phases import CHECKS
from stockade.programme.gates.records import (
    Check,
    Decision,
    Input,
    Outcome,
    decision_path,
    keep,
    sealed,
    solution_policy_path,
    writing,
)
from stockade.spec.digests import file_digest
from stockade.spec.plan.gates import Phase
from stockade.spec.plan.plan import Plan

_FROM_WORST: tuple[Outcome, ...] = ("fail", "gap", "pass")


def owner_of(plan: Plan, path: Path) -> str:
    owner, reviewer = plan.gates.owner or plan.containment.recovery_owner, plan.gates.reviewer
    if reviewer and reviewer.casefold().split() == owner.casefold().split():
        raise InputError(f"{path}: `gates.reviewer` is the owner, so is not independent.", "Name another, or nobody.")
    return owner


def decide(case: Case, phase: Phase) -> Decision:
    checks = list(CHECKS[phase](case))
    if case.doubts:  # such a file may be the very one that showed a failure
        observed = listed(f"{path.name}: {reason}" for path, reason in case.doubts.items())
        checks.append(
            Check(
                claim="Every result can be verified",
                outcome="gap",
                observed=f"{observed}. Restore each, or move it out of the results.",
            )
        )
    beside = case.plan_path.parent.resolve()
    return Decision(
        plan=case.plan.name,
        phase=phase,
        outcome=min((check.outcome for check in checks), key=_FROM_WORST.index, default="gap"),
        owner=owner_of(case.plan, case.plan_path),
        reviewer=case.plan.gates.reviewer,
        checks=tuple(checks),
        criteria=case.plan.gates.criteria(phase),
        inputs=tuple(
            Input(path=os.path.relpath(path.resolve(), beside), digest=file_digest(path)) for path in case.read
        ),
        scope=case.scope,
        hosts=tuple(case.assured_hosts),
        advisories=tuple(case.advisories),
        overrides=tuple(
            dict.fromkeys(each for log in case.results.logs if log.path in case.read for each in log.verdict.overrides)
        ),
    )


def record(decision: Decision, plan_path: Path) -> str | None:
    """Returns why it could not be sealed, if so. It is written all the same, or an earlier pass would stay in force."""
    document, problem = decision.model_dump(mode="json") | {"seal": None}, None
    try:
        document = sealed(decision)
    except HostError as error:
        problem = str(error)
    keep(document, decision_path(plan_path, decision.phase))
    if decision.phase == "boundary" and decision.outcome != "pass":  # a command that it prints may name this
        with writing(policy := solution_policy_path(plan_path)):
            replace_file(policy, SOLUTION_POLICY.encode(), 0o644)
    return problem
