"""What is wrong with a cell's description under any policy and with any image, found before anything is pulled."""

import graphlib
import re

from stockade.engine import capabilities
from stockade.errors import InputError
from stockade.spec.cell.cell import CellSpec, Service, may_cover
from stockade.spec.cell.subnets import assign_addresses, choose_subnets

_ULIMITS = (
    "as", "core", "cpu", "data", "fsize", "locks", "memlock", "msgqueue", "nice", "nofile", "nproc", "rss", "rtprio",
    "rttime", "sigpending", "stack",
)  # fmt: skip
_NAMESPACED_SYSCTL = re.compile(
    r"(net|fs\.mqueue)(\.[\w-]+)+|kernel\.(msgmax|msgmnb|msgmni|sem|shmall|shmmax|shmmni|shm_rmid_forced|domainname)"
)


def check_soundness(spec: CellSpec) -> None:
    _check_references(spec)
    assign_addresses(spec, choose_subnets(spec))
    for service in spec.services:
        _check_conditions(service, spec)
        _check_process(service)
        for mount in service.mounts:
            if not may_cover(mount.target):
                raise InputError(
                    f"Service `{service.name}` cannot have a mount at {mount.target}.", "Choose another path."
                )


def _check_references(spec: CellSpec) -> None:
    names = [service.name for service in spec.services]
    for service in spec.services:
        if names.count(service.name) > 1:
            raise InputError(f"Two services are named `{service.name}`.", "Rename one.")
        for attachment in service.networks:
            if attachment.network not in spec.networks:
                raise InputError(
                    f"Service `{service.name}` joins the network `{attachment.network}`, which is not declared.",
                    "Add it under the top-level `networks`.",
                )
        if service.network_of and (service.networks or service.network_of not in service.depends_on):
            raise InputError(
                f"Service `{service.name}` shares the network of `{service.network_of}`.",
                "Give it no `networks` of its own, and let it depend on that service.",
            )
        for other in (*service.depends_on, *service.links.values()):
            if other not in names:
                raise InputError(
                    f"Service `{service.name}` depends on `{other}`, and there is no such service.",
                    f"Name one of: {', '.join(names)}.",
                )
    try:
        graphlib.TopologicalSorter({service.name: service.depends_on for service in spec.services}).prepare()
    except graphlib.CycleError as error:
        raise InputError(f"`depends_on` goes in a circle: {' -> '.join(error.args[1])}.", "Remove one link.") from None


def _check_conditions(service: Service, spec: CellSpec) -> None:
    for other in spec.services:
        wanted, who = service.depends_on.get(other.name), f"Service `{service.name}` waits for `{other.name}`"
        if wanted == "healthy" and other.healthcheck == "none":
            raise InputError(
                f"{who} to be healthy, but its health check is disabled.",
                "Give it a `healthcheck`, or wait for `service_started`.",
            )
        if wanted == "completed" and (other.idle or other.restart == "always" or other is spec.services[0]):
            why = "the default service must stay up" if other is spec.services[0] else "it is kept running for ever"
            raise InputError(f"{who} to complete, but {why}.", "Do that work in a service with no `restart`.")


def _check_process(service: Service) -> None:
    who = f"Service `{service.name}`"
    if unknown := {*service.cap_add, *service.cap_drop} - {*capabilities.ALL, "ALL"}:
        raise InputError(f"{who} names the unknown capability {min(unknown)}.", "Correct it, or remove it.")
    for name in service.sysctls:
        if not _NAMESPACED_SYSCTL.fullmatch(name):
            raise InputError(
                f"{who} sets the sysctl `{name}`, which would change the whole kernel. Docker refuses that too.",
                "Remove it. A service may set `net.*`, `fs.mqueue.*` and the `kernel.*` limits of System V IPC.",
            )
    for name, (soft, hard) in service.ulimits.items():
        if name not in _ULIMITS:
            raise InputError(f"{who} names the unknown ulimit `{name}`.", f"Use one of: {', '.join(_ULIMITS)}.")
        if hard != -1 and not 0 <= soft <= hard:
            raise InputError(f"{who} has a soft `{name}` ulimit above its hard one.", "Lower `soft`, or raise `hard`.")
