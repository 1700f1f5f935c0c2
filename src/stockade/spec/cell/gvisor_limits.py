"""What a cell asks for that gVisor cannot give, and what the policy makes of such a cell."""

import collections
from collections.abc import Iterator

from stockade.errors import InputError
from stockade.spec.cell.cell import CellSpec, Service
from stockade.spec.policy.microvm import GVISOR_ISOLATIONS
from stockade.spec.policy.policy import Policy

# Every service may bind a low port and ping, whatever these say.
_ALWAYS_SO = {"net.ipv4.ip_unprivileged_port_start", "net.ipv4.ping_group_range"}


def reasons_to_move(spec: CellSpec, policy: Policy, isolation: str) -> list[str]:
    """Why a cell that no override matches gets `vm` in place of `isolation`. Raises where the policy refuses it."""
    if policy.if_gvisor_breaks == "warn" or isolation not in ("auto", *GVISOR_ISOLATIONS):
        return []
    reasons = [*impossibilities(spec), *differences(spec), *spec.gvisor_breaks]
    if reasons and policy.if_gvisor_breaks == "refuse":
        raise InputError(
            f"The policy has `if_gvisor_breaks: refuse`. {' '.join(reasons)}",
            "Set that key to `vm`, or name this task's isolation under `overrides`.",
        )
    return reasons


def moved(reasons: list[str]) -> list[str]:
    return [f"The cell runs under `vm`, as `if_gvisor_breaks` asks. {reason}" for reason in reasons]


def differences(spec: CellSpec) -> Iterator[str]:
    """A sentence for each thing that would work otherwise than under Docker."""
    users: dict[tuple[str, str], list[Service]] = collections.defaultdict(list)
    written = set()
    for service in spec.services:
        if not service.needs_runc and (ignored := sorted(service.sysctls.keys() - _ALWAYS_SO)):
            yield f"gVisor ignores the `sysctls` of `{service.name}`: {', '.join(ignored)}."
        for mount in service.mounts:
            if mount.source:
                users[mount.kind, mount.source].append(service)
                written |= set() if mount.read_only else {(mount.kind, mount.source)}
    for (kind, source), services in users.items():
        names = list(dict.fromkeys(f"`{service.name}`" for service in services))
        if len(names) > 1 and (kind, source) in written and not all(service.needs_runc for service in services):
            what = f"the volume `{source}`" if kind == "volume" else "a bound folder"
            yield (
                f"{' and '.join(names)} share {what}. Under gVisor they see each other's files, but not each other's "
                "locks, sockets, pipes or inotify events."
            )


def impossibilities(spec: CellSpec) -> Iterator[str]:
    """A sentence for each thing that could not start at all."""
    by_name = {service.name: service for service in spec.services}
    for service in spec.services:
        if service.network_of and not (service.needs_runc and by_name[service.network_of].needs_runc):
            yield (
                f"Service `{service.name}` has `network_mode: service:{service.network_of}`, and gVisor gives each "
                "service a network stack of its own."
            )
