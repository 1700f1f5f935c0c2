"""The host's policy is the ceiling: a run's policy can only narrow it."""

from stockade.errors import InputError
from stockade.spec.policy.microvm import Isolation
from stockade.spec.policy.policy import Policy

STRENGTH: tuple[Isolation, ...] = ("container", "gvisor", "vm", "nested")
_FIX = "Change the run's policy, or ask root to change host-policy.yaml in STOCKADE_HOME."


def under_ceiling(policy: Policy, host: Policy) -> tuple[Policy, list[str]]:
    """The policy that holds, and what the host's took from it. A permission that the host withholds is refused."""
    if host.overrides:
        raise InputError("A host's policy cannot hold `overrides`.", "Ask root to move them into the runs' policies.")
    weakest = "gvisor" if host.isolation == "auto" else host.isolation
    for isolation in (policy.isolation, *policy.other_isolations()):
        if isolation != "auto" and STRENGTH.index(isolation) < STRENGTH.index(weakest):
            raise InputError(
                f"This host allows no isolation weaker than `{weakest}`, and the run asks `{isolation}`.", _FIX
            )
    withheld = [f"microvm.permit: [{name}]" for name in policy.microvm.permit if name not in host.microvm.permit]
    withheld += ["allow_emulation"] if policy.allow_emulation and not host.allow_emulation else []
    if policy.mirror and policy.mirror.install_scripts and not (host.mirror and host.mirror.install_scripts):
        withheld.append("mirror.install_scripts")
    if policy.mirror and host.mirror and policy.mirror.name != host.mirror.name:
        withheld.append(f"mirror: {policy.mirror.name}")
    machine = {}
    for name in host.microvm.model_fields_set - {"permit"}:
        own, hosts = getattr(policy.microvm, name), getattr(host.microvm, name)
        is_choice = isinstance(hosts, str)
        if is_choice and own != hosts and name in policy.microvm.model_fields_set:
            withheld.append(f"microvm.{name}: {own}")
        machine[name] = hosts if is_choice else min(own, hosts)
    if withheld:
        raise InputError(f"This host's policy does not allow `{withheld[0]}`.", _FIX)
    forbidden = {name: tuple(dict.fromkeys((*getattr(host.forbidden, name), *own))) for name, own in policy.forbidden}
    changes = {
        "isolation": weakest if policy.isolation == "auto" and weakest in ("vm", "nested") else policy.isolation,
        "budgets": policy.budgets.within(host.budgets),
        "microvm": policy.microvm.model_copy(update=machine),
        "egress": policy.egress.within(host.egress),
        "compose": policy.compose.within(host.compose),
        "build": policy.build.within(host.build),
        "canaries": tuple(dict.fromkeys((*host.canaries, *policy.canaries))),
        "forbidden": policy.forbidden.model_copy(update=forbidden),
        "triggers": policy.triggers.at_least(host.triggers),
        "response": policy.response.at_least(host.response),
        "keep": policy.keep.within(host.keep),
    }
    held = policy.model_copy(update=changes)
    notices = [
        f"This host's policy lowers `budgets.{name}` from {asked:.12g} to {getattr(held.budgets, name):.12g}."
        for name, asked in policy.budgets
        if name != "run" and asked != getattr(held.budgets, name)
    ]
    notices += [
        f"This host's policy lowers `keep.{name}` from {asked} to {getattr(held.keep, name)}."
        for name, asked in policy.keep
        if name in policy.keep.model_fields_set and asked != getattr(held.keep, name)
    ]
    return held, notices
