"""Starts a service's container from its finished bundle, and again for each restart."""

import math
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stockade.engine import capabilities, disks, linux, network
from stockade.engine.cgroups import Cgroup
from stockade.engine.container import Container
from stockade.engine.framing import Message
from stockade.engine.ids import OWN_IDS
from stockade.engine.runtime_processes import RuntimeProcesses
from stockade.engine.runtimes import Runtime
from stockade.engine.sensors import Sensors


class Launcher(NamedTuple):  # `dataclasses` takes a tenth of the time that the engine needs to load
    service: Message
    runtime: Runtime
    cgroup: Cgroup
    sensors: Sensors
    root: Path
    id_base: int
    network: int
    shares_files: bool  # whether it has a mount that another service could change
    await_links: Callable[[], None]

    def start(self) -> Container:
        service = self.service
        granted = capabilities.of_service(service)
        control, far = socket.socketpair()
        with far:
            pid = self._run_runc(far) if self.runtime.name == "runc" else self._run_runsc(far, granted)
        processes = RuntimeProcesses(self.runtime, pid, self.cgroup, "pid" in service["host_namespaces"])
        container = Container(control, pid, self.runtime, processes)
        self.sensors.attach(service["name"], pid, self.root)
        return container

    def start_after(self, ended: Container) -> Container:
        self.sensors.detach(self.service["name"])
        ended.reap()
        if self.runtime.name == "runsc" and self.service["links"]:
            network.address_again(self.network, self.service["links"])
        return self.start()

    def replace_init(self, container: Container, timeout_s: float) -> None:
        self.sensors.adopt_init(self.service["name"], lambda: container.replace_init(timeout_s))

    def _run_runc(self, control: socket.socket) -> int:
        linux.in_background(self.sensors.study_kernel)
        if self.service["sysctls"]:  # they may name a link, or undo what is set with the links
            self.await_links()
        pid = self.runtime.run((), control)
        self._show_processors(pid)
        self.await_links()
        return pid

    def _show_processors(self, pid: int) -> None:
        """`make -j$(nproc)` must not plan for the whole host. Cells take turns at which processors they get."""
        every, count = sorted(os.sched_getaffinity(0)), math.ceil(self.service["cpus"])
        if count < len(every):
            first = (self.id_base // (2 * OWN_IDS) + self.service["index"]) * count
            os.sched_setaffinity(pid, {every[(first + number) % len(every)] for number in range(count)})

    def _run_runsc(self, control: socket.socket, granted: frozenset[str]) -> int:
        if not self.service["read_only"]:
            disks.occupy_tmp(self.root, self.id_base)
        self.await_links()  # gVisor copies them as it starts
        flags = [f"--network={'sandbox' if self.service['links'] else 'none'}"]
        flags += ["--net-raw", "--allow-packet-socket-write"] if "NET_RAW" in granted else []
        flags += [] if self.shares_files else ["--file-access-mounts=exclusive"]  # so gVisor may cache
        return self.runtime.run(flags + self.sensors.runsc_flags(self.service["name"], self.root.parent), control)
