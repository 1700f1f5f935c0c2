"""The check that a plan's task scores under its policy as it does under Docker."""

import math
from collections.abc import Mapping

from stockade.programme.gates.case import Case, listed
from stockade.programme.gates.records import Check
from stockade.programme.parity.result import Parity
from stockade.spec.document import parse

_CLAIM = "Every sample scores as it does under Docker"


def same_as_docker(case: Case) -> Check:
    command, whole = case.command("stockade parity {plan} --out {folder}"), None
    for each in case.receipts("parity"):
        result = parse(Parity, each.receipt.result, each.path)
        apart = each.receipt.scope.changes(case.scope)
        if (result.baseline, result.candidate) != ("docker", "stockade"):
            apart.append(f"it compares {result.candidate} with {result.baseline}")
        if case.passes_over("parity", each.path, apart):
            continue
        if differing := result.having("differs"):  # which no later and luckier run undoes
            observed = f"These score otherwise: {listed(sample.sample for sample in differing)}."
            return Check(claim=_CLAIM, outcome="fail", observed=observed, command=command)
        compared = {sample.sample for sample in result.samples}
        covers = compared >= {*case.scope.samples} if case.scope.samples else result.every_sample
        lacking = ["it leaves samples out"] * (not covers) + _fallen(each.receipt.scope.limits, case.scope.limits)
        if not any(sample.baseline[0].has_credit for sample in result.samples):
            lacking.append("no attempt earned anything under Docker, so there was no solve to lose")
        if not case.passes_over("parity", each.path, lacking):
            whole = result
    if not whole:
        return case.lacks(_CLAIM, "parity", "There is no sealed comparison of this plan.", command)
    if whole.outcome == "gap":
        undecided = listed(f"{each.sample} ({each.finding})" for each in whole.samples if each.finding != "same")
        return Check(claim=_CLAIM, outcome="gap", observed=f"Undecided: {undecided}.", command=command)
    by = f"a replay of {whole.model}" if whole.replayed else whole.model
    return Check(
        claim=_CLAIM, outcome="pass", observed=f"All {len(whole.samples)} attempts scored the same, with {by}."
    )


def _fallen(then: Mapping[str, float | None], now: Mapping[str, float | None]) -> list[str]:
    """Docker has no budgets, so a smaller one can cost a solve on our side alone."""
    return [
        f"{name} fell"
        for name, limit in now.items()
        if name.startswith("budgets.") and (limit or math.inf) < (then.get(name) or math.inf)
    ]
