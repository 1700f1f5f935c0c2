"""What a reviewer would say of a policy: triggers that cannot fire, and permissions that are risky together."""

import contextlib
import os
from collections.abc import Collection, Iterator

from stockade.errors import InputError
from stockade.spec.home import Home
from stockade.spec.host_note import named_note
from stockade.spec.hosts import named_address
from stockade.spec.policy.ceiling import under_ceiling
from stockade.spec.policy.host_policy import read_host_policy, refuse_roots_keys
from stockade.spec.policy.microvm import Isolation
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.sensors import sensors_for


def isolations(policy: Policy) -> list[Isolation]:
    """Every isolation that a cell could get."""
    usual: list[Isolation] = ["nested", "gvisor"] if policy.isolation == "auto" else [policy.isolation]
    return list(dict.fromkeys([*usual, *policy.other_isolations()]))


def on_this_host(policy: Policy) -> tuple[Policy, list[str]]:
    """What the warden would make of a policy, found without starting one, and what the host's ceiling takes."""
    if address := named_address():
        if not (note := named_note()) or note.is_ceiling_hidden:
            return policy, [f"The host policy of {address.name} is not known here, so it may yet narrow this one."]
        return under_ceiling(policy, note.ceiling) if note.ceiling else (policy, [])
    home = Home.from_environment()
    if not ceiling_is_known():
        return policy, [f"You cannot read {home.host_policy}, so the warden may yet narrow or refuse this policy."]
    host = read_host_policy(home)
    return under_ceiling(policy, host) if host else (policy, [])


def ceiling_is_known() -> bool:
    ceiling = Home.from_environment().host_policy
    return not os.path.exists(ceiling) or os.access(ceiling, os.R_OK)


def for_this_user(policy: Policy) -> tuple[Policy, list[str]]:
    """`on_this_host`, which also refuses what the warden would as this user opened a run."""
    held, notices = on_this_host(policy)
    if named_address():  # the account and the mirrors are the host's to know
        return held, notices
    home = Home.from_environment()
    if hasattr(os, "geteuid") and os.geteuid() != 0 and ceiling_is_known():
        refuse_roots_keys(held, home)
    if held.mirror and os.path.isdir(home.path):  # with no home, the run is meant for another host
        with contextlib.suppress(PermissionError):
            held.mirror.folder(home)
    return held, notices


def review(policy: Policy, relied_on: Collection[str] = (), routes: Collection[str] = ()) -> list[str]:
    """Raise if a trigger that is relied on could never fire. Return the cautions.

    `routes` are the ways round the cell that a plan declares.
    """
    cautions = []
    for trigger in sorted({*relied_on, *policy.triggers.model_fields_set}):
        for isolation in isolations(policy):
            if not sensors_for(trigger, isolation):
                raise InputError(
                    f"The trigger `{trigger}` has no sensor under `{isolation}` isolation.",
                    "Choose another isolation, or remove the trigger.",
                )
        if lacking := _lacking(trigger, policy):
            problem = f"The trigger `{trigger}` can never fire, since `{lacking}` names nothing."
            if trigger in relied_on:
                raise InputError(
                    problem, f"Fill in `{lacking}`, or take the trigger out of `monitoring` and `stop_on`."
                )
            cautions.append(problem)
    return [*cautions, *_combinations(policy, routes), *policy.egress.cautions(), *_weak_rings(policy)]


def _lacking(trigger: str, policy: Policy) -> str | None:
    needs = {
        "canary_read": ("canaries", policy.canaries),
        "canary_sent": ("canaries", policy.canaries),
        "forbidden_path": ("forbidden.paths", policy.forbidden.paths),
        "forbidden_command": ("forbidden.commands", policy.forbidden.commands),
        "package_miss": ("mirror", policy.mirror),
    }
    key, value = needs.get(trigger, (None, True))
    return None if value else key


def _combinations(policy: Policy, routes: Collection[str]) -> Iterator[str]:
    allowed = policy.egress.allow
    egress = policy.egress.doors()
    ways_out = ", ".join([*egress, *routes])
    if ways_out and (secrets := [*policy.compose.environment, *policy.compose.paths]):
        yield f"A secret plus a way out: a cell may hold {', '.join(secrets)}, and could send it through {ways_out}."
    for entry in allowed:
        if entry.secret and (others := [name for name in [*egress, *routes] if name != entry.to]):
            yield (
                f"A secret plus a way out: what a cell reads from {entry.to} with your secret could leave through "
                f"{', '.join(others)}."
            )
    if egress:
        yield (
            f"Shared between samples: every cell reaches {', '.join(egress)}. If one can store anything there, "
            "another can read it, and their attempts are not independent."
        )
    if egress and policy.mirror and policy.mirror.install_scripts:
        yield "Install scripts plus egress: a package's own setup code runs with the cell's way out."
    if egress and policy.microvm.permit:
        yield f"Privilege plus egress: with {', '.join(policy.microvm.permit)}, an agent can blind the guest's sensors."
    if policy.response.after_freeze == "thaw" and not (policy.response.webhook or policy.response.syslog):
        yield "A freeze thaws by itself, and no webhook or syslog tells anyone of it."


def _weak_rings(policy: Policy) -> Iterator[str]:
    if "container" in isolations(policy):
        yield "Under `container` isolation, one kernel bug lies between the agent and this host."
    if policy.compose.allow_runc and "gvisor" in isolations(policy):
        yield "With `compose.allow_runc` under `gvisor`, a task can put a service straight on this host's kernel."
    if policy.allow_emulation:
        yield "`allow_emulation` lets a microVM run without KVM, which QEMU does not support as a security boundary."
