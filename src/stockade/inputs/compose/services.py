"""Translates one compose service into a cell's service."""

import hashlib
import ipaddress
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stockade.errors import InputError
from stockade.inputs.compose import schema
from stockade.inputs.compose.sources import Declared, Sources, read_env_file
from stockade.inputs.compose.variables import awaits_sample
from stockade.spec.cell.cell import Service
from stockade.spec.document import parse

_CONDITIONS = {
    "service_started": "started",
    "service_healthy": "healthy",
    "service_completed_successfully": "completed",
}
_RESTARTS = {"false": "no", "unless-stopped": "always"}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_NO_EFFECT = {
    "ports": "nothing is published on the host, though other services reach those ports",
    "labels": "a cell carries only its task, sample and epoch",
    "logging": "a cell has no log driver",
    "stop_signal": "a cell is destroyed at once",
    "mem_reservation": "memory is capped, not reserved",
    "memswap_limit": "the memory budget covers swap",
}


@dataclass
class Translator:
    sources: Sources
    notices: list[str]
    copies: dict[str, Path] = field(default_factory=dict)

    def translate(self, name: str, declared: Declared, image: str) -> Service:
        service, limits = declared.service, declared.service.deploy.resources.limits
        _check_platform(service.platform)
        self.notices += [f"Service `{name}`: {text}." for text in _differences(service)]
        if service.entrypoint == () and not service.command and "command" not in declared.waiting:
            raise InputError(
                "its `entrypoint` is empty, which discards the image's command too, and it has no `command`.",
                "Give it one; `command: tail -f /dev/null` keeps it up.",
            )
        restart, _, count = service.restart.partition(":")
        namespaces = {"pid": service.pid, "ipc": service.ipc, "uts": service.uts, "network": service.network_mode}
        fields = {
            "name": name,
            "image": image,
            "entrypoint": service.entrypoint,
            "command": service.command,
            "stdin_open": service.stdin_open or service.tty,
            "restart": _RESTARTS.get(restart, restart),
            "max_restarts": int(count or 0) or None,
            "environment": self._environment(declared),
            "working_dir": service.working_dir,
            "user": service.user,
            "hostname": service.hostname,
            "networks": self._attachments(service),
            "extra_hosts": _extra_hosts(service),
            "mounts": [self._mount(name, mount, declared) for mount in (*service.volumes, *service.tmpfs)],
            "read_only": service.read_only,
            "healthcheck": _healthcheck(service.healthcheck),
            "depends_on": {
                other: _CONDITIONS[dependency.condition]
                for other, dependency in service.depends_on.items()
                if dependency.required or other in self.sources.services
            },
            # To Docker, zero and -1 mean no limit. Here that leaves the cell's own budget.
            "memory": service.mem_limit or limits.memory or None,
            "cpus": service.cpus or limits.cpus or None,
            "processes": max(service.pids_limit or limits.pids or 0, 0) or None,
            "shm_size": service.shm_size or None,
            "ulimits": {key: (limit.soft, limit.hard) for key, limit in service.ulimits.items()},
            "cap_add": [capability.upper().removeprefix("CAP_") for capability in service.cap_add],
            "cap_drop": [capability.upper().removeprefix("CAP_") for capability in service.cap_drop],
            "needs_runc": service.runtime == "runc",
            "privileged": service.privileged,
            "devices": [_device(device) for device in service.devices],
            "host_namespaces": [kind for kind, mode in namespaces.items() if mode == "host"],
            **dict(map(_security_option, service.security_opt)),
        }
        return parse(Service, {key: value for key, value in fields.items() if value is not None}, declared.source)

    def filled(self, assignments: dict[str, str | None]) -> dict[str, str]:
        """A name with no value takes the caller's, if the policy lets it."""
        values = {
            key: self.sources.variables.get(key) if value is None else value for key, value in assignments.items()
        }
        return {key: value for key, value in values.items() if value is not None and not awaits_sample(value)}

    def _environment(self, declared: Declared) -> dict[str, str]:
        environment: dict[str, str] = {}
        for file in declared.service.env_file:
            if file.required or os.path.exists(declared.directory / file.path):
                values = read_env_file(self.sources.files.resolve(file.path, declared.directory))
                environment |= self.sources.variables.screen(self.filled(values))
        return environment | self.filled(declared.service.environment)

    def _attachments(self, service: schema.Service) -> list[dict[str, Any]]:
        mode = service.network_mode
        if mode and service.networks:
            raise InputError("`network_mode` and `networks` exclude each other.", "Remove one of them.")
        if mode in ("none", "host"):
            return []
        if mode not in (None, "bridge", "default"):
            raise InputError(
                f"`network_mode: {mode}` is not supported.",
                "Put both services on one network, and reach the other by its name.",
            )
        attachments = service.networks or {"default": schema.Attachment()}
        addresses = {
            network: attachment.ipv4_address
            for network, attachment in attachments.items()
            if attachment.ipv4_address and network not in self.sources.waiting_networks
        }
        for network, address in addresses.items():
            _check_address(address, network, self.sources.networks.get(network))
        return [
            {"network": network, "aliases": attachment.aliases, "address": addresses.get(network)}
            for network, attachment in attachments.items()
        ]

    def _mount(self, name: str, mount: schema.Mount, declared: Declared) -> dict[str, Any]:
        common = {"target": mount.target, "read_only": mount.read_only}
        if mount.type == "tmpfs":
            return {"kind": "tmpfs", "size": (mount.tmpfs and mount.tmpfs.size) or None, **common}
        if mount.type == "volume":
            if mount.source and mount.source not in self.sources.volumes:
                raise InputError(
                    f"the volume `{mount.source}` is not declared.",
                    f"Add it under the top-level `volumes`, or write `./{mount.source}` for a folder.",
                )
            source = mount.source or _name("anonymous", name + mount.target)
            return {"kind": "volume", "source": source, "seeded": not mount.volume.nocopy, **common}
        if not mount.source:
            raise InputError(f"the bind at `{mount.target}` has no `source`.", "Name a file or folder of the task.")
        path = self.sources.files.resolve(mount.source, declared.directory)
        copy = _name("copy", str(path))
        self.copies[copy] = path
        if not mount.read_only:
            self.notices.append(f"Service `{name}`: `{mount.source}` is copied in, so writes never reach the host.")
        return {"kind": "copy", "source": copy, **common}


def _name(kind: str, identity: str) -> str:
    return f"{kind}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]}"


def _differences(service: schema.Service) -> Iterator[str]:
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


def _check_platform(wanted: str | None) -> None:
    here = _ARCHITECTURES.get(platform.machine(), platform.machine())
    system, _, rest = (wanted or "linux").partition("/")
    architecture = rest.partition("/")[0] or here
    if system != "linux" or _ARCHITECTURES.get(architecture, architecture) != here:
        raise InputError(f"`platform: {wanted}` cannot run on this linux/{here} host.", "Use a host of that kind.")


def _check_address(address: str, name: str, network: schema.Network | None) -> None:
    subnets = [entry.subnet for entry in network.ipam.config] if network else []
    try:
        inside = any(ipaddress.IPv4Address(address) in ipaddress.IPv4Network(subnet) for subnet in subnets)
    except ValueError:
        inside = False
    if not inside:
        raise InputError(
            f"`ipv4_address: {address}` is not in a subnet of the network `{name}`.",
            "Give that network an `ipam.config` with a `subnet` that holds it.",
        )


def _extra_hosts(service: schema.Service) -> dict[str, str]:
    for host, address in service.extra_hosts.items():
        try:
            ipaddress.ip_address(address)
        except ValueError:
            reason = "a cell cannot reach its host" if address == "host-gateway" else "that is not an address"
            raise InputError(
                f"`extra_hosts` maps `{host}` to `{address}`, but {reason}.",
                f"Give an address, or add `{host}` to the `aliases` of the service that answers for it.",
            ) from None
    return service.extra_hosts


def _healthcheck(check: schema.Healthcheck | None) -> dict[str, Any] | str | None:
    if check is None:
        return None
    form, *rest = check.test or ("",)
    if check.disable or form == "NONE":
        return "none"
    if form not in ("CMD", "CMD-SHELL") or not rest:
        raise InputError("`healthcheck.test` holds no command.", 'Write it as a string, or as ["CMD", "program", ...].')
    return {
        "test": rest if form == "CMD" else ["/bin/sh", "-c", *rest],
        "interval_s": check.interval or 30,
        "timeout_s": check.timeout or 30,
        "retries": check.retries or 3,
        "start_period_s": check.start_period,
    }


def _device(device: str) -> str:
    source, *rest = device.split(":")
    if rest and rest[0].startswith("/") and rest[0] != source:
        raise InputError(f"`devices` gives {source} another name.", "Use the same path on both sides.")
    return source


def _security_option(option: str) -> tuple[str, bool]:
    match option.replace(":", "=", 1).split("="):
        case ["no-new-privileges"] | ["no-new-privileges", "true"]:
            return "no_new_privileges", True
        case ["no-new-privileges", "false"]:
            return "no_new_privileges", False
        case ["seccomp", "unconfined"]:
            return "seccomp_unconfined", True
    raise InputError(
        f"`security_opt: [{option}]` is not supported.",
        "Remove it. A cell takes only `no-new-privileges` and `seccomp=unconfined`.",
    )
