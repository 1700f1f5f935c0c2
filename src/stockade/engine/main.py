"""The engine's operations. It runs until its channel closes."""

import functools
import gc
import json
import os
import socket
import subprocess
from pathlib import Path

from stockade.engine import bundle, capabilities, disks, kept, linux, network, runtimes, senders, walls
from stockade.engine.cgroups import Cgroup
from stockade.engine.framing import Message
from stockade.engine.process_table import ProcessTable, list_in_gvisor, list_in_kernel
from stockade.engine.runtime_processes import RuntimeProcesses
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
        granted = capabilities.of_service(service)
        is_router = runtime == "runc" and "NET_ADMIN" in granted
        await_links = linux.in_background(lambda: None if owner else self._link(net, service["links"], is_router))
        earlier = self._kept.layer(directory, id_base) if self._kept else None
        root = self._disks.mount_root(directory, service["layers"], users, id_base, earlier)
        disks.write_files(root, service["files"], service["working_dir"], id_base)
        mounts, sources = self._mounts(service, directory, users)
        mounts += walls.post_rules(root, service["rules"]) + walls.raise_walls(directory, self._walls, id_base)
        self._sensors.plant(name, root, id_base, mounts=sources)

        cgroup = self._cgroup.child(
            directory.name,
            memory=service["memory"],
            cpus=service["cpus"],
            processes=_host_threads(service["processes"], runtime, 1),
        )
        self._sensors.expect(service, cgroup)
        # runsc cannot join a user namespace, so it makes a twin with the same ids.
        joined = {"network": net, "user": users if runtime == "runc" else None}
        paths = {
            kind: runtimes.namespace_file(number, directory / f"{kind}-namespace")
            for kind, number in joined.items()
            if number is not None
        }
        configuration = bundle.configuration(service, directory, mounts, paths, id_base, cgroup.path)
        (directory / "config.json").write_text(json.dumps(configuration))

        control, far = socket.socketpair()
        command = self._layout["runtimes"][runtime]
        with far:
            if runtime == "runc":
                linux.in_background(self._sensors.study_kernel)
                if service["sysctls"]:  # they may name a link, or undo what is set with the links
                    await_links()
                pid = runtimes.start_runc(command, directory, far)
                table = ProcessTable(functools.partial(list_in_kernel, pid))
                await_links()
            else:
                await_links()  # gVisor copies them as it starts
                flags = [f"--network={'sandbox' if service['links'] else 'none'}"]
                flags += ["--net-raw", "--allow-packet-socket-write"] if "NET_RAW" in granted else []
                if not any(sources.values()):  # nobody else can change its /tmp, so gVisor may cache it
                    flags.append("--file-access-mounts=exclusive")
                flags += self._sensors.runsc_flags(name, directory)
                pid = runtimes.start_runsc([*command, *flags], directory, far, cgroup)
                table = ProcessTable(functools.partial(list_in_gvisor, runtimes.ps_argv(command, directory)))
        if control.recv(1) != b"R":
            raise EngineError(f"its init did not start: {runtimes.complaint(directory)}")
        self._await_stamps()
        self._sensors.attach(name, pid, root)
        processes = RuntimeProcesses(runtime, pid, cgroup, granted)
        self._services[name] = Service(name, control, cgroup, table, self._grace_s, self._channel.announce, processes)
        if service["main"]:
            self._services[name].start_main(service["main"])

    def _link(self, namespace: int, links: list[Message], is_router: bool) -> None:
        self._await_hub()
        network.attach(namespace, links, forwarding=is_router)

    def _mounts(
        self, service: Message, directory: Path, users: int | None
    ) -> tuple[list[Message], dict[str, Path | None]]:
        mounts = [bundle.bind(self._init, bundle.INIT, read_only=True)]
        sources: dict[str, Path | None] = {}
        if service["runtime"] == "runsc" and disks.has_own_tmp(directory / "root"):
            # Otherwise gVisor keeps an empty /tmp in memory, outside the disk budget and out of the sensors' sight.
            mounts.append(bundle.bind(directory / "root/tmp", "/tmp", service["read_only"]))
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
        control.recv(1)
        table = ProcessTable(functools.partial(list_in_kernel, init.pid))
        self._services[GUEST] = Service(GUEST, control, cgroup, table, self._grace_s, self._channel.announce)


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
