"""Whether every cell of a log ran under the policy that the log is read against."""

from collections.abc import Iterable
from pathlib import Path

from inspect_ai.log import EvalLog

from stockade.programme.plans.assumptions import Assumption, assume
from stockade.programme.plans.run_evidence import RunRecord
from stockade.spec.plan.plan import PlanRecord

POLICY_KEY = "stockade_policy"  # in the log's metadata: the digest of the plan's policy under the host's ceiling


def policy_held(log: EvalLog, plan: PlanRecord | None, runs: Iterable[RunRecord]) -> list[Assumption]:
    """A cell has its run's policy. Evidence that cannot be read is already a gap, so it is not counted here."""
    used = [run for run in runs if run.stories and run.evidence.policy_digest]
    if not used or (not plan and len(used) == 1):
        return []
    planned = [run for run in used if not plan or (run.conditions.get("plan") or {}).get("digest") == plan.digest]
    # A log of 0.1.0 states no digest, and its first run stands for it.
    due = (log.eval.metadata or {}).get(POLICY_KEY) or (planned[0].evidence.policy_digest if planned else None)
    others = [
        f"run {Path(run.evidence.folder).name} "
        + (f"had the policy {run.evidence.policy_digest:.19}" if run in planned else "was not started for this plan")
        for run in used
        if run not in planned or run.evidence.policy_digest != due
    ]
    claim = "Every cell ran under the plan's policy" if plan else "Every cell ran under the same policy"
    return [assume(claim, others, f"{due!s:.19}", violated=True)]
