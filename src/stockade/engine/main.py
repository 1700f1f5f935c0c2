"""The engine's operations. It runs until its channel closes."""

import gc
import json
import os
import socket
import subprocess
from pathlib import Path

from stockade.engine import (
    bundle,
    capabilities,
    disks,
    head_start,
    kept,
    linux,
    memory,
    network,
    resolver,
    runtimes,
    senders,
    walls,
)
from stockade.engine.cgroups import Cgroup
from stockade.engine.container import Container
from stockade.engine.framing import Message
from stockade.engine.launcher import Launcher
from stockade.engine.sensors import Sensors
from stockade.engine.service import Service
from stockade.engine.streams import Channel, EngineError, Stream

GUEST = "@guest"
# gVisor's own threads and stubs, for each process inside and for the sandbox as a whole.
_HOST_THREADS_PER_PROCESS, _HOST_THREADS_PER_SANDBOX = 8, 512


class Engine:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._services: dict[str, Service] = {}
        self._namespaces: dict[str, tuple[int | None, int]] = {}  # each service's users and network
        self._sensors: Sensors | None = None

    def handle(self, request: Message, stream: Stream) -> Message:
        match request["op"]:
            case "ping":
                return {"kernel": os.uname().release}
            case "prepare":
                self._prepare(request)
            case "copy":
                self._disks.unpack_copies(stream.input())
            case "start":
                self._start(request)
            case "head_start":
                head_start.await_quiet(self._services[request["service"]].cgroup, request["seconds"])
            case "start_guest":
                self._start_guest()
            case "prepare_build":
                from stockade.engine.builder import Builder  # which no cell needs

                self._builder = Builder(request)
            case "build":
                return self._builder.run(stream)
            case "finish_build":
                return self._builder.finish()
            case "kill_commands":
                for service in list(self._services.values()):
                    service.kill_commands()
            case "still":
                kept.still_scratch(self._cgroup)
            case "forget_changes":
                assert self._sensors
                self._sensors.forget_changes()
            case "flush":
                for service in list(self._services.values()):
                    service.report_any_end()
                    service.output.flush()
                if self._sensors:
                    self._sensors.check_budgets()
                self._flush()
            case operation:
                try:
                    return self._services[request["service"]].perform(operation, request, stream)
                finally:
                    # What a command did should reach the warden before its result reaches the model.
                    self._flush()
        return {}

    def _flush(self) -> None:
        if self._sensors:
            self._sensors.flush()

    def _prepare(self, request: Message) -> None:
        self._await_hub = linux.in_background(lambda: network.make_hub(request["networks"]))
        self._await_stamps = linux.in_background(lambda: senders.stamp(request["networks"]))
        self._layout = layout = request["layout"]
        self._grace_s = request["grace_s"]
        self._init = disks.make_workspace(layout["init"])
        self._disks = disks.Disks(layout)
        self._kept = kept.KeptDisk(layout["kept"], request["kept_id_base"], self._init) if layout["kept"] else None
        for name, layers, target in request["volumes"]:
            self._disks.make_volume(name, layers, target)
        self._budgets = budgets = request["budgets"]
        self._cgroup = Cgroup(layout["cgroup"]).child(
            "services",
            memory=budgets["memory"],
            cpus=budgets["cpus"],
            processes=_host_threads(budgets["processes"], request["runtime"], request["services"]),
        )
        self._walls = request["sensors"].get("walls", {})
        self._sensors = Sensors(request["sensors"], lambda batch: self._channel.announce({"sensed": batch}))

    def _start(self, service: Message) -> None:
        assert self._sensors
        name, runtime = service["name"], service["runtime"]
        directory = disks.WORKSPACE / f"service-{service['index']}"
        directory.mkdir()
        id_base = 0 if service["true_root"] else self._layout["id_base"]
        owner = service["network_of"]
        users, net = self._namespaces[owner] if owner else runtimes.new_namespaces(self._init, id_base)
        self._namespaces[name] = users, net
        await_links = linux.in_background(lambda: None if owner else self._link(net, service))
        earlier = self._kept.layer(directory, id_base) if self._kept else None
        root = self._disks.mount_root(directory, service["layers"], users, id_base, earlier)
        disks.write_files(root, service["files"], service["working_dir"], id_base)
        mounts, sources = self._mounts(service, directory, users)
        mounts += walls.post_rules(root, service["rules"]) + walls.raise_walls(directory, self._walls, id_base)
        self._sensors.plant(name, root, id_base, mounts=sources)

        usable, ceiling = memory.limits(runtime, service["memory"], self._budgets["memory"])
        processes = _host_threads(service["processes"], runtime, 1)
        cgroup = self._cgroup.child(directory.name, memory=ceiling, cpus=service["cpus"], processes=processes)
        program = runtimes.Runtime(runtime, self._layout["runtimes"][runtime], directory, cgroup)
        held = memory.Memory(cgroup, program, usable, usable == service["memory"] < self._budgets["memory"])
        if runtime == "runc":
            held.show_in(directory / "meminfo")
            mounts.append(bundle.bind(directory / "meminfo", "/proc/meminfo", read_only=True))
        self._sensors.expect(service, cgroup, held.kills)
        # runsc cannot join a user namespace, so it makes a twin with the same ids.
        joined = {"network": net, "user": users if runtime == "runc" else None}
        paths = {
            kind: runtimes.namespace_file(number, directory / f"{kind}-namespace")
            for kind, number in joined.items()
            if number is not None
        }
        configuration = bundle.configuration(service, directory, mounts, paths, id_base, cgroup.path)
        configuration["annotations"] = {"stockade.memory": str(usable)}  # see tools/gvisor_oom.go
        (directory / "config.json").write_text(json.dumps(configuration))
        shares_files = any(sources.values())
        launcher = Launcher(service, program, cgroup, self._sensors, root, id_base, net, shares_files, await_links)
        container = launcher.start()
        self._await_stamps()
        self._services[name] = Service(name, container, cgroup, held, self._grace_s, self._channel.announce)
        self._services[name].begin(service["main"], launcher)

    def _link(self, namespace: int, service: Message) -> None:
        links, under_runc = service["links"], service["runtime"] == "runc"
        self._await_hub()
        network.attach(namespace, links, forwarding=under_runc and "NET_ADMIN" in capabilities.of_service(service))
        if links and under_runc:
            linux.in_network(namespace, resolver.answer_as_docker)

    def _mounts(
        self, service: Message, directory: Path, users: int | None
    ) -> tuple[list[Message], dict[str, Path | None]]:
        # The whole folder, since a mount point cannot be renamed: init may be started again, with rights of its own.
        mounts = [bundle.bind(self._init.parent, os.path.dirname(bundle.INIT), read_only=True)]
        sources: dict[str, Path | None] = {}
        if service["runtime"] == "runsc" and service["read_only"] and disks.has_own_tmp(directory / "root"):
            mounts.append(bundle.bind(directory / "root/tmp", "/tmp", read_only=True))  # or gVisor would add its own
        for index, mount in enumerate(sorted(service["mounts"], key=lambda mount: mount["target"].count("/"))):
            target = mount["target"]
            mounts = [each for each in mounts if each["destination"] != target]
            if mount["kind"] == "tmpfs":
                size = mount["size"] or self._budgets["memory"]
                mounts.append(bundle.filesystem("tmpfs", target, "nosuid", "nodev", "mode=1777", f"size={size}"))
                sources[target] = None
            else:
                sources[target] = source = self._disks.source(mount)
                shifted = self._disks.shifted(source, directory / f"mount-{index}", users)
                mounts.append(bundle.bind(shifted, target, mount["read_only"]))
        return mounts, sources

    def _start_guest(self) -> None:
        """Run an init as root in the microVM itself, outside every container."""
        if not self._layout["guest"]:
            raise EngineError("there is no guest outside a microVM")
        self._await_hub()
        cgroup = Cgroup(self._layout["cgroup"]).child("guest")
        control, far = socket.socketpair()
        with far:
            init = subprocess.Popen(cgroup.enter([str(self._init)]), stdin=far.fileno(), start_new_session=True)
        self._guest_init = init  # were it collected, Python would reap it
        container = Container(control, init.pid, None, None)
        self._services[GUEST] = Service(
            GUEST, container, cgroup, memory.Memory(cgroup), self._grace_s, self._channel.announce
        )
        self._services[GUEST].begin(None, None)


def _host_threads(processes: int, runtime: str, sandboxes: int) -> int:
    if runtime == "runc":
        return processes
    return processes * _HOST_THREADS_PER_PROCESS + sandboxes * _HOST_THREADS_PER_SANDBOX


def serve(channel_fd: int) -> None:
    gc.freeze()
    gc.enable()
    os.umask(0o022)
    linux.adopt_orphans()
    channel = Channel(channel_fd)
    channel.serve(Engine(channel).handle)
