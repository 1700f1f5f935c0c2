"""Translates one compose service into a cell's service."""

import os
from typing import Any

from stockade.errors import InputError
from stockade.inputs.compose import no_effect, schema
from stockade.inputs.compose.env_files import read_env_file, read_raw_env_file
from stockade.inputs.compose.mounts import Mounts
from stockade.inputs.compose.networking import network_fields
from stockade.inputs.compose.sources import Declared, Sources
from stockade.inputs.compose.variables import awaits_sample
from stockade.spec.cell.cell import Service
from stockade.spec.document import parse
from stockade.spec.host_note import cell_architecture

_CONDITIONS = {
    "service_started": "started",
    "service_healthy": "healthy",
    "service_completed_successfully": "completed",
}
_RESTARTS = {"false": "no", "none": "no", "unless-stopped": "always", "any": "always"}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Translator:
    def __init__(self, sources: Sources, notices: list[str]) -> None:
        self.sources, self.notices = sources, notices
        self._mounts = Mounts(sources)
        self.copies = self._mounts.copies

    def translate(self, name: str, declared: Declared, image: str) -> Service:
        service, limits = declared.service, declared.service.deploy.resources.limits
        _check_platform(service.platform)
        notices = list(no_effect.of_service(service))
        if service.entrypoint == ("",) and not service.command and "command" not in declared.waiting:
            raise InputError(
                'its `entrypoint` is `[""]`, which discards the image\'s command too, and it has no `command`.',
                "Give it one; `command: tail -f /dev/null` keeps it up.",
            )
        restart, max_restarts = _restart(service)
        namespaces = {"pid": service.pid, "ipc": service.ipc, "uts": service.uts, "network": service.network_mode}
        fields = {
            "name": name,
            "image": image,
            "entrypoint": service.entrypoint,
            "command": service.command,
            "init": service.init,
            "stdin_open": service.stdin_open or service.tty,
            "restart": restart,
            "max_restarts": max_restarts or None,
            "environment": self._environment(declared),
            "working_dir": service.working_dir,
            "user": service.user,
            **network_fields(service, self.sources, notices),
            **self._mounts.fields(name, declared, notices),
            "sysctls": service.sysctls,
            "read_only": service.read_only,
            "healthcheck": _healthcheck(service.healthcheck),
            "depends_on": self._dependencies(service),
            # To Docker, zero and -1 mean no limit. Here that leaves the cell's own budget.
            "memory": service.mem_limit or limits.memory or None,
            "cpus": service.cpus
            or limits.cpus
            or max(service.cpu_quota or 0, 0) / (service.cpu_period or 100_000)
            or None,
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
        self.notices += [f"Service `{name}`: {text}." for text in notices]
        return parse(Service, {key: value for key, value in fields.items() if value is not None}, declared.source)

    def filled(self, assignments: dict[str, str | None]) -> dict[str, str]:
        """A name with no value takes the caller's, if the policy lets it."""
        values = {
            key: self.sources.variables.get(key) if value is None else value for key, value in assignments.items()
        }
        return {key: value for key, value in values.items() if value is not None and not awaits_sample(value)}

    def _environment(self, declared: Declared) -> dict[str, str]:
        values: dict[str, str | None] = {}
        for file in declared.service.env_file:
            if file.required or os.path.exists(declared.directory / file.path):
                path = self.sources.files.resolve(file.path, declared.directory)
                values |= (
                    read_raw_env_file(path) if file.format else read_env_file(path, self.sources.variables, values)
                )
        values = {key: value for key, value in values.items() if key not in declared.service.environment}
        return self.sources.variables.screen(self.filled(values)) | self.filled(declared.service.environment)

    def _dependencies(self, service: schema.Service) -> dict[str, str]:
        """As Compose has it, a service also waits for those whose names, volumes or network it uses."""
        kind, _, owner = (service.network_mode or "").partition(":")
        implied = [each.partition(":")[0] for each in (*service.links, *service.volumes_from)]
        return dict.fromkeys([*implied, owner] if kind == "service" else implied, "started") | {
            other: _CONDITIONS[dependency.condition]
            for other, dependency in service.depends_on.items()
            if dependency.required or other in self.sources.services
        }


def _restart(service: schema.Service) -> tuple[str, int]:
    if policy := service.deploy.restart_policy:
        return _RESTARTS.get(policy.condition, policy.condition), policy.max_attempts
    restart, _, count = service.restart.partition(":")
    return _RESTARTS.get(restart, restart), int(count or 0)


def _check_platform(wanted: str | None) -> None:
    here = cell_architecture()
    system, _, rest = (wanted or "linux").partition("/")
    architecture = rest.partition("/")[0] or here
    if system != "linux" or _ARCHITECTURES.get(architecture, architecture) != here:
        raise InputError(f"`platform: {wanted}` cannot run on this linux/{here} host.", "Use a host of that kind.")


def _healthcheck(check: schema.Healthcheck | None) -> dict[str, Any] | str | None:
    if check is None:
        return None
    form, *rest = check.test or ("",)
    if check.disable or form == "NONE":
        return "none"
    if check.test and (form not in ("CMD", "CMD-SHELL") or not rest):
        raise InputError("`healthcheck.test` holds no command.", 'Write it as a string, or as ["CMD", "program", ...].')
    return {
        "test": ["/bin/sh", "-c", *rest] if form == "CMD-SHELL" else rest,
        "interval_s": check.interval,
        "timeout_s": check.timeout,
        "retries": check.retries,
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
