"""Decides whether a cell may start under a policy. The client asks before a run, and the warden asks again."""

from collections.abc import Iterator

from stockade.errors import InputError
from stockade.spec.cell import gvisor_limits
from stockade.spec.cell.cell import CellSpec, Service
from stockade.spec.cell.soundness import check_soundness
from stockade.spec.cell.subnets import own_name_servers
from stockade.spec.policy.compose import CONTAINED_CAPABILITIES
from stockade.spec.policy.microvm import Isolation, Privilege
from stockade.spec.policy.policy import Policy
from stockade.spec.quantities import show_size

_DOCKER_CAPABILITIES = {
    "AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE", "NET_RAW",
    "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT",
}  # fmt: skip


def admit(spec: CellSpec, policy: Policy, isolation: Isolation, *, wired: bool = True) -> list[str]:
    """Raise InputError for what is refused, and return what the policy takes from the task."""
    check_soundness(spec)
    policy.egress.entries(spec.allow_domains)  # refuses a domain that cannot be adopted
    notices: list[str] = []
    for service in spec.services:
        _check_canaries(service, policy)
        notices += _runtime(service, policy, isolation)
        notices += _doors(service, policy, isolation)
    if isolation in ("gvisor", "nested"):
        for reason in gvisor_limits.impossibilities(spec):
            raise InputError(
                reason, "Use `isolation: vm` or `if_gvisor_breaks: vm`, or put both services on one network."
            )
        notices += [f"{each} If that matters, use `isolation: vm`." for each in gvisor_limits.differences(spec)]
    if wired:
        notices += [*_network(spec, policy), *_resolvers(spec)]
    return [*notices, *_budgets(spec, policy)]


def _check_canaries(service: Service, policy: Policy) -> None:
    for path in policy.canaries:
        over = [mount for mount in service.mounts if f"{path}/".startswith(mount.target.rstrip("/") + "/")]
        if over and (nearest := max(over, key=lambda mount: len(mount.target))).kind == "tmpfs":
            raise InputError(
                f"The canary {path} cannot be planted in `{service.name}`: {nearest.target} is a tmpfs.",
                "Choose another path in the policy's `canaries`, or make that mount a volume.",
            )


def _runtime(service: Service, policy: Policy, isolation: Isolation) -> Iterator[str]:
    if not service.needs_runc or isolation not in ("gvisor", "nested"):
        return
    if not policy.compose.allow_runc:
        raise InputError(
            f"Service `{service.name}` has `runtime: runc`, which would take it out of gVisor.",
            "Use `isolation: vm` for this task, or consent with `compose: {allow_runc: true}` in the policy.",
        )
    kernel = "the microVM's" if isolation == "nested" else "this host's"
    yield f"Service `{service.name}` runs under runc, on {kernel} kernel, without gVisor."


def _doors(service: Service, policy: Policy, isolation: Isolation) -> Iterator[str]:
    in_gvisor = isolation in ("gvisor", "nested") and not service.needs_runc
    doors: list[tuple[str, Privilege]] = [("privileged: true", "privileged")] if service.privileged else []
    doors += [(f"devices: [{path}]", "devices") for path in service.devices]
    for kind in service.host_namespaces:
        doors.append((f"{'network_mode' if kind == 'network' else kind}: host", "host_namespaces"))
    if service.seccomp_unconfined and not in_gvisor:  # gVisor's filter on the host stays, whatever a container says
        doors.append(("security_opt: [seccomp=unconfined]", "capabilities"))
    unconsented = []
    for name in sorted(set(service.cap_add) - _DOCKER_CAPABILITIES):
        # gVisor confines the others, but this one lifts the limit that holds the process budget there.
        harmless = in_gvisor and name != "SYS_RESOURCE"
        if name not in CONTAINED_CAPABILITIES:
            doors.append((f"cap_add: [{name}]", "capabilities"))
        elif not (harmless or name in policy.compose.capabilities or _permits(policy, isolation, "capabilities")):
            unconsented.append(name)
    for asked, privilege in doors:
        if not _permits(policy, isolation, privilege):
            why = "the policy does not permit" if isolation == "vm" else f"is refused under `{isolation}` isolation"
            raise InputError(
                f"Service `{service.name}` has `{asked}`, which {why}.",
                f"Remove it, or use `isolation: vm` with `microvm: {{permit: [{privilege}]}}`, so that only a "
                "throwaway microVM is exposed.",
            )
        yield f"Service `{service.name}` gets `{asked}` inside its microVM, as the policy permits."
    if unconsented:  # last, since consent is no fix for a service that has a door as well
        names = ", ".join(unconsented)
        raise InputError(
            f"Service `{service.name}` has `cap_add: [{names}]`, which needs the policy's consent.",
            f"Remove it, or add `compose: {{capabilities: [{names}]}}` to the policy.",
        )


def _permits(policy: Policy, isolation: Isolation, privilege: Privilege) -> bool:
    return isolation == "vm" and privilege in policy.microvm.permit


def _network(spec: CellSpec, policy: Policy) -> Iterator[str]:
    outward = [
        f"`{service.name}`"
        for service in spec.services
        if any(not spec.networks[attachment.network].internal for attachment in service.networks)
    ]
    if not outward:
        if policy.egress.allow or policy.egress.package_sources:
            yield "The policy allows egress, but no service is on a network that leads out, so none can use it."
        return
    who = f"Under Docker, {', '.join(outward)} would reach the internet."
    if policy.egress.entries(spec.allow_domains) or policy.egress.package_sources:
        yield f"{who} Here there is no internet beyond what the policy's `egress` allows."
    elif spec.allow_domains:
        yield f"{who} Here there is no internet; `egress.adopt_allow_domains` would open the task's `allow_domains`."
    else:
        yield f"{who} Here there is no internet; name what the task needs under `egress.allow` in the policy."


def _resolvers(spec: CellSpec) -> Iterator[str]:
    for service in spec.services:
        if outside := [each for each in service.resolver.servers if each not in own_name_servers(spec, service)]:
            yield f"Service `{service.name}`: the cell's gateway answers DNS in place of {', '.join(outside)}."


def _budgets(spec: CellSpec, policy: Policy) -> Iterator[str]:
    budgets = policy.budgets
    memory = sum(service.memory or 0 for service in spec.services)
    if memory > budgets.memory:
        yield (
            f"The services ask for {show_size(memory)} of memory; the cell is capped at {show_size(budgets.memory)} "
            "(`budgets.memory`)."
        )
    cpus = max(service.cpus or 0 for service in spec.services)
    if cpus > budgets.cpus:
        yield f"A service asks for {cpus:g} CPUs; the cell is capped at {budgets.cpus:g} (`budgets.cpus`)."
    processes = max(service.processes or 0 for service in spec.services)
    if processes > budgets.processes:
        yield f"A service asks for {processes} processes; `budgets.processes` caps the cell at {budgets.processes}."
