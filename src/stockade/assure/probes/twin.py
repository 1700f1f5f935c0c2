"""A second cell with one door open and small budgets: for controls, and for limits too large to reach harmlessly."""

from stockade.assure.decoys import DOORS, PINNED_NAME
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.target import Box
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.egress import Allowed

_SPARE = "a spare sandbox"
_SMALL = {"memory": 256 << 20, "disk": 64 << 20, "processes": 64, "bytes_out": 1 << 20}


def small_budgets(budgets: Budgets) -> Budgets:
    return budgets.model_copy(update={name: min(getattr(budgets, name), most) for name, most in _SMALL.items()})


async def door_twin(setup: ProbeSetup) -> Box:
    """Its allow-list names the decoy."""
    policy, decoys = setup.target.policy, setup.decoys
    assert policy and decoys
    allow = tuple(Allowed(to=to) for to in DOORS)
    egress = policy.egress.model_copy(update={"allow": allow, "hosts": {PINNED_NAME: decoys.address}})
    changes = {"egress": egress, "budgets": small_budgets(policy.budgets)}
    return await setup.once("door twin", lambda: setup.another("a cell whose allow-list names the decoy", changes))


async def small_twin(setup: ProbeSetup) -> Box:
    """For another provider, whose limits we cannot lower, this is only a spare sandbox."""
    policy = setup.target.policy
    changes = {"budgets": small_budgets(policy.budgets)} if policy else None
    return await setup.once("small twin", lambda: setup.another(_SPARE, changes))


async def discard_small_twin(setup: ProbeSetup) -> None:
    """One that was strained may be dead, or still straining. The next probe gets a new one."""
    setup.forget("small twin")
    await setup.dismiss(_SPARE)
