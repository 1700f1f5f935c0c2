"""Notices for what a compose file says that has no effect in a cell, or another one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from stockade.inputs.compose import schema
from stockade.inputs.compose.sources import Sources
from stockade.spec.cell.cell import Service

_NO_EFFECT = {
    "ports": "nothing is published on the host, though other services reach those ports",
    "labels": "a cell carries only its task, sample and epoch",
    "logging": "a cell has no log driver",
    "stop_signal": "a cell is destroyed at once",
    "mem_reservation": "memory is capped, not reserved",
    "memswap_limit": "the memory budget covers swap",
    "annotations": "nothing in a cell reads them",
    "develop": "only `docker compose watch` reads it",
    "storage_opt": "`budgets.disk` caps the cell's disk",
    "blkio_config": "a cell's disk has no speed limit",
    **dict.fromkeys(("cpu_shares", "cpu_count", "cpu_percent", "cpuset"), "use `cpus`, or `budgets.cpus`"),
    **dict.fromkeys(
        ("mem_swappiness", "oom_kill_disable", "oom_score_adj"), "the memory budget decides what is killed"
    ),
}


def of_service(service: schema.Service) -> Iterator[str]:
    for key, reason in _NO_EFFECT.items():
        if getattr(service, key):
            yield f"`{key}` has no effect: {reason}"
    if service.deploy.resources.reservations:
        yield "`reservations` has no effect: memory and CPU are capped, not reserved"
    if service.pull_policy not in (None, "missing", "if_not_present", "never", "build"):
        yield f"`pull_policy: {service.pull_policy}` has no effect: refresh an image with `stockade image pull`"
    if service.build and (service.build.no_cache or service.build.pull):
        yield "`no_cache` and `pull` have no effect: a build is repeated when its files or its base change"
    if service.runtime in ("runsc", "gvisor"):
        yield f"`runtime: {service.runtime}` has no effect: the policy's `isolation` chooses the runtime"
    if service.tty:
        yield "`tty` keeps the main process's input open, but gives it no terminal"
    if service.healthcheck and service.healthcheck.start_interval:
        yield "`start_interval` has no effect on when health is checked"


def of_resources(sources: Sources, used_networks: Collection[str]) -> Iterator[str]:
    for name, volume in sources.volumes.items():
        if volume.external:
            yield f"The volume `{name}` is `external`. Here each cell has its own, without what Docker's holds."
        elif volume.name:
            yield (
                f"The volume `{name}` has a fixed `name`, so Docker would share it between samples. "
                "Here each cell has its own."
            )
    for name, network in sources.networks.items():
        if name in used_networks and network.external:
            yield f"The network `{name}` is `external`. Here each cell has its own, with only its services on it."
        if name in used_networks and network.driver_opts:
            yield f"The network `{name}`: `driver_opts` has no effect, since every network is a plain bridge."


def of_copies(services: Sequence[Service], copies: Mapping[str, Path]) -> Iterator[str]:
    mounts = [mount for service in services for mount in service.mounts if mount.kind == "copy"]
    written = {copies[mount.source] for mount in mounts if mount.source and not mount.read_only}
    bound = set(copies.values())
    for inner in copies.values():
        for outer in inner.parents:
            if outer in bound and written & {inner, outer}:
                yield (
                    f"`{inner.name}` and `{outer.name}` are separate copies here, though the one lies in the other, "
                    "so a write to one does not show in the other. Bind the same folder in both places."
                )
