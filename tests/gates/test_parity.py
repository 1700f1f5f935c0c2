from pathlib import Path

from stockade.programme.gates.records import Receipt, keep_receipt
from stockade.programme.parity.result import Outcome, Parity, SampleParity
from stockade.programme.parity.subject import from_plan
from tests.gates.gating import PLAN, change, expect, gate


def seal(finding="same", **changes):
    """Stands in for `stockade parity`, which would need Docker."""
    tries = (Outcome(scores={"s": "C"}),)
    sample = SampleParity(sample="one", epoch=1, finding=finding, baseline=tries, candidate=tries)
    fields = {"task": "t", "baseline": "docker", "candidate": "stockade", "isolations": (), "model": "m"}
    fields |= {"replayed": True, "every_sample": True, "samples": (sample,), "overrides": (), "logs": ()}
    result = Parity(**fields | changes).model_dump(mode="json")
    return keep_receipt(Receipt(kind="parity", scope=from_plan(PLAN).scope, result=result), Path("logs"))


def test_a_plan_can_require_parity(programme):
    expect(gate("stack"), "pass")
    change({"gates.require_parity": True})
    expect(gate("stack", "--verify"), "stale")
    expect(gate("stack"), "gap", "no sealed comparison")
    for changes, said in (
        ({"baseline": "container"}, "compares stockade with container"),
        ({"every_sample": False}, "leaves samples out"),
        ({"finding": "flaky"}, "one (flaky)"),
    ):
        path = seal(**changes)
        expect(gate("stack"), "gap", said)
        path.unlink()
    seal()
    expect(gate("stack"), "pass", "All 1 attempts scored the same")
    seal("differs", every_sample=False)
    expect(gate("stack"), "fail", "These score otherwise: one")
