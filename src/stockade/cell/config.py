"""Joins what the task asks, what its images set and what the policy allows into the requests that an engine takes."""

import base64
import dataclasses
import posixpath
from collections.abc import Mapping
from pathlib import Path

from stockade.cell.launch import EngineSpec
from stockade.cell.network.addresses import Addresses
from stockade.engine import capabilities
from stockade.engine.framing import Message
from stockade.errors import InputError
from stockade.images.store import Store
from stockade.spec.cell.cell import GUEST, CellSpec, Healthcheck, Labels, Mount, Service
from stockade.spec.cell.cross import RULES_PATH
from stockade.spec.policy.compose import CONTAINED_CAPABILITIES
from stockade.spec.policy.microvm import Isolation
from stockade.spec.policy.policy import Policy
from stockade.spec.text import printable

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class CellConfig:
    """Making one starts nothing, so whatever is wrong with a request is found before a cell exists."""

    def __init__(self, spec: CellSpec, labels: Labels, policy: Policy, isolation: Isolation, store: Store) -> None:
        self.spec, self.labels, self.policy, self.isolation = spec, labels, policy, isolation
        self.services = {service.name: service for service in spec.services}
        self.images = {service.name: store.resolve(service.image) for service in spec.services}
        self.addresses = Addresses(spec)
        self.engine_spec = EngineSpec(
            isolation=isolation,
            task=printable(labels.task),
            disks=tuple(dict.fromkeys(disk for image in self.images.values() for disk in image.disks)),
            runtimes=tuple(sorted({self.runtime(service) for service in spec.services})),
            budgets=policy.budgets,
            microvm=policy.microvm,
            allow_emulation=policy.allow_emulation,
        )
        self.keep = False  # whether its owner has asked for its disk
        self.kept_id_base: int | None = None
        self._environment: dict[str, str] = {}
        self._files: dict[str, bytes] = {}
        for service in spec.services:
            self._main(service)
            for name, wanted in service.depends_on.items():
                if wanted == "healthy" and not self.healthcheck(self.services[name]):
                    raise InputError(
                        f"Service `{service.name}` waits for `{name}` to be healthy, but neither that service nor its "
                        "image has a health check.",
                        "Give it a `healthcheck`, or wait for `service_started`.",
                    )

    def open_on(self, disk: Path, id_base: int) -> None:
        """Start from the files of an ended cell of the same services, whose root had that id on its disk."""
        self.engine_spec, self.kept_id_base = dataclasses.replace(self.engine_spec, kept=disk), id_base

    def add_from_gateway(self, environment: Mapping[str, str], files: Mapping[str, bytes]) -> None:
        """Add what the gateway gives to every service."""
        self._environment |= environment
        self._files |= files

    def runtime(self, service: Service) -> str:
        return "runsc" if self.isolation in ("gvisor", "nested") and not service.needs_runc else "runc"

    def describe_images(self) -> Message:
        return {
            name: {
                "reference": image.record.copy_of or image.reference,
                "digest": image.digest,
                "substitutions": image.substitutions,
            }
            for name, image in self.images.items()
        }

    def volumes(self) -> list[tuple[str | None, list[int], str | None]]:
        """Each use of a volume: its name, and the image and path that it may be filled from."""
        return [
            (mount.source, self._layers_of(service), mount.target if mount.seeded else None)
            for service in self.spec.services
            for mount in self._mounts(service)
            if mount.kind == "volume"
        ]

    def _mounts(self, service: Service) -> list[Mount]:
        """Under a writable root an image's VOLUME needs no volume: the layer is as private, and nothing is copied."""
        wanted = self.images[service.name].config.volumes if service.read_only else ()
        covered = {posixpath.normpath(mount.target) for mount in service.mounts}
        prefix = f"_image-{self.spec.services.index(service)}"
        anonymous = [
            Mount(kind="volume", source=f"{prefix}-{number}", target=target)
            for number, target in enumerate(wanted)
            if target not in covered
        ]
        return [*service.mounts, *anonymous]

    def _layers_of(self, service: Service) -> list[int]:
        numbers = {disk: number for number, disk in enumerate(self.engine_spec.disks)}
        return [numbers[disk] for disk in self.images[service.name].disks]

    def healthcheck(self, service: Service) -> Healthcheck | None:
        if service.healthcheck == "none":
            return None
        inherited = self.images[service.name].config.healthcheck
        return service.healthcheck.over(inherited) if service.healthcheck else inherited

    def _network_owner(self, service: Service) -> Service:
        """As under Docker, a service that shares another's network has its host name and its resolver too."""
        return self._network_owner(self.services[service.network_of]) if service.network_of else service

    def process(
        self, name: str, user: str | None = None, cwd: str | None = None, env: Mapping[str, str] | None = None
    ) -> Message:
        """Who a command runs as, where, and with what environment."""
        if name == GUEST:
            environment = {"PATH": DEFAULT_PATH, **(env or {})}
            return {"service": name, "user": user or "", "directory": cwd or "/", "environment": environment}
        service, image = self.services[name], self.images[name].config
        owner = self._network_owner(service)
        environment = {"PATH": DEFAULT_PATH, "HOSTNAME": owner.hostname or owner.name}
        environment |= {key: value for key, _, value in (entry.partition("=") for entry in image.env)}
        directory = posixpath.join("/", service.working_dir or image.working_dir)
        return {
            "service": name,
            "user": user or service.user or image.user,
            "directory": posixpath.join(directory, cwd) if cwd else directory,
            "environment": environment | self._environment | service.environment | dict(env or {}),
        }

    def start_request(self, service: Service) -> Message:
        budgets, owner = self.policy.budgets, self._network_owner(service)
        hostname = owner.hostname or owner.name
        supplied = self._files | {
            "/etc/hosts": self.addresses.hosts_file(owner).encode(),
            "/etc/hostname": f"{hostname}\n".encode(),
            "/etc/resolv.conf": self.addresses.resolver_file(owner).encode(),
        }
        files = {path: _file(content, 0o644, 0, 0) for path, content in supplied.items()}
        files |= {each.path: _file(each.text.encode(), each.mode, each.uid, each.gid) for each in service.text_files}
        # The user namespace that owns a network is shared with it.
        sharers = [each for each in self.spec.services if self._network_owner(each) is owner]
        return service.model_dump(mode="json", exclude={"text_files"}) | {
            "index": self.spec.services.index(service),
            "layers": self._layers_of(service),
            "runtime": self.runtime(service),
            "true_root": self.isolation == "vm" and any(map(_needs_true_root, sharers)),
            "hostname": hostname[:64],
            "working_dir": self.process(service.name)["directory"],
            "mounts": [mount.model_dump(mode="json") for mount in self._mounts(service)],
            "links": self.addresses.links(service),
            "host_namespaces": [*service.host_namespaces, *({"network"} & {*owner.host_namespaces})],
            "files": files,
            "rules": {"path": RULES_PATH, "text": arm.text} if (arm := self.spec.arm) and arm.text else None,
            "memory": min(service.memory or budgets.memory, budgets.memory),
            "cpus": min(service.cpus or budgets.cpus, budgets.cpus),
            "processes": min(service.processes or budgets.processes, budgets.processes),
            "main": self._main(service),
        }

    def _main(self, service: Service) -> Message | None:
        if service.idle:
            return None
        if not (arguments := self.images[service.name].config.arguments(service)):
            raise InputError(
                f"Service `{service.name}` has no command, and neither has its image.",
                "Give it one; `command: tail -f /dev/null` keeps it up.",
            )
        process = self.process(service.name)
        if any(
            "\0" in text
            for text in (
                *arguments,
                process["user"],
                process["directory"],
                *map("".join, process["environment"].items()),
            )
        ):
            raise InputError(
                f"Service `{service.name}` has a NUL character in its command or environment.", "Remove it."
            )
        return (
            process
            | {"arguments": arguments}
            | service.model_dump(include={"init", "restart", "max_restarts", "stdin_open"})
        )


def _file(content: bytes, mode: int, uid: int, gid: int) -> Message:
    return {"content": base64.b64encode(content).decode(), "mode": mode, "uid": uid, "gid": gid}


def _needs_true_root(service: Service) -> bool:
    """These doors lead nowhere inside a user namespace, and a policy that opens them in a guest means them to."""
    beyond = set(service.cap_add) - capabilities.DEFAULT - CONTAINED_CAPABILITIES - {"MKNOD"}
    return bool(service.privileged or service.devices or service.host_namespaces or beyond)
