"""Firecracker under its own jailer, with no control socket."""

import asyncio
import json
import os
import socket
from asyncio.subprocess import PIPE, STDOUT
from contextlib import AsyncExitStack
from pathlib import Path

from stockade.cell.allocation import Allocation
from stockade.cell.microvm.hypervisor import GUEST_MAC, TAP, Machine, Started, hypervisor_uid
from stockade.cell.microvm.jail import require_devices
from stockade.cell.microvm.sizes import MAX_CPUS
from stockade.cell.microvm.tap import open_tap
from stockade.engine.cgroups import Cgroup
from stockade.engine.guest import VSOCK_PORT
from stockade.errors import HostError
from stockade.spec.policy.microvm import HypervisorName
from stockade.tools.installed import Tools

_JAIL_ID = "cell"
_KERNEL_ARGUMENTS = (
    "console=ttyS0", "reboot=k", "pci=off", "i8042.noaux", "i8042.nomux", "i8042.dumbkbd", "swiotlb=noforce",
    "stockade_channel=vsock",
)  # fmt: skip


class Firecracker:
    name: HypervisorName = "firecracker"
    kvm = True
    max_disks = 15  # it has 19 interrupt lines on x86, and the network, vsock, VMGenID and VMClock take four
    max_cpus = MAX_CPUS
    overhead_mib = 64

    def __init__(self, tools: Tools) -> None:
        if self.name not in tools.parts:
            fix = "Unpack an upstream release, and run `sudo stockade setup --firecracker PATH`."
            raise HostError("This host was set up without Firecracker.", fix)
        self._binary, self.version = tools.program(self.name), tools.parts[self.name].version
        self._jailer = self._binary.with_name("jailer")

    async def start(self, allocation: Allocation, cgroup: Cgroup, machine: Machine, stack: AsyncExitStack) -> Started:
        require_devices(allocation)
        uid, base = hypervisor_uid(allocation), allocation.directory / "jail"
        root = base / self._binary.name / _JAIL_ID / "root"
        root.mkdir(parents=True)
        (root / "config.json").write_text(json.dumps(configuration(machine)))
        (root / "config.json").chmod(0o444)
        listener = stack.enter_context(_listen(root, uid))

        binds: list[str | Path] = ["--ro-bind", machine.uncompressed_kernel, root / "kernel"]
        binds += ["--ro-bind", machine.initramfs, root / "initramfs"]
        for number, disk in enumerate(machine.disks):
            binds += ["--bind" if disk.writable else "--ro-bind", disk.path, root / f"disk{number}"]
            if disk.writable:
                os.chown(disk.path, uid, uid)
        if namespace := machine.network_namespace:
            os.close(open_tap(namespace, uid))  # Firecracker attaches to it by name
        process = await allocation.spawn(
            [
                # The jailer's change of uid would cut Firecracker's tie to the warden's life. This PID namespace keeps
                # it, and this mount namespace lends the files without copying them.
                "bwrap", "--dev-bind", "/", "/", *binds, "--unshare-pid", "--unshare-ipc", "--unshare-uts",
                *(() if namespace else ("--unshare-net",)), "--die-with-parent", "--cap-add", "ALL",
                self._jailer, "--id", _JAIL_ID, "--exec-file", self._binary, "--uid", str(uid), "--gid", str(uid),
                "--chroot-base-dir", base, *(("--netns", f"/proc/{os.getpid()}/fd/{namespace}") if namespace else ()),
                "--resource-limit", "no-file=256", "--resource-limit", f"fsize={machine.largest_file()}",
                "--", "--no-api", "--config-file", "/config.json", "--level", "Error",
            ],
            cgroup,
            stdout=PIPE,
            stderr=STDOUT,
        )  # fmt: skip

        async def connect() -> socket.socket:
            # The engine connects before any workload runs. After it, nothing listens.
            with listener:
                channel, _ = await asyncio.get_running_loop().sock_accept(listener)
            _take_back(root)
            return stack.enter_context(channel)

        return Started(process, connect)


def configuration(machine: Machine) -> dict[str, object]:
    drives = [
        {"drive_id": f"disk{n}", "path_on_host": f"disk{n}", "is_root_device": False, "is_read_only": not d.writable}
        for n, d in enumerate(machine.disks)
    ]
    uplink = {"iface_id": "uplink", "host_dev_name": TAP, "guest_mac": GUEST_MAC}
    return {
        "boot-source": {
            "kernel_image_path": "kernel",
            "initrd_path": "initramfs",
            "boot_args": machine.command_line(*_KERNEL_ARGUMENTS),
        },
        "drives": drives,
        "machine-config": {"vcpu_count": machine.cpus, "mem_size_mib": machine.memory_mib, "smt": False},
        "network-interfaces": [uplink] if machine.network_namespace else [],
        "vsock": {"guest_cid": 3, "uds_path": "vsock"},
    }


def _listen(root: Path, uid: int) -> socket.socket:
    listener, name = socket.socket(socket.AF_UNIX), f"vsock_{VSOCK_PORT}"
    folder = os.open(root, os.O_PATH)
    try:
        listener.bind(f"/proc/self/fd/{folder}/{name}")  # the full path can be too long for a socket
    finally:
        os.close(folder)
    os.chown(root / name, uid, uid)
    listener.listen(1)
    listener.setblocking(False)
    return listener


def _take_back(root: Path) -> None:
    """The jailer gives the hypervisor its root, where it could fill the host's disk. It has now opened all it needs."""
    for folder, _, files, descriptor in os.fwalk(root):
        os.fchown(descriptor, 0, 0)
        os.fchmod(descriptor, 0o755 if Path(folder) == root else 0o700)
        for name in files:
            os.chown(name, 0, 0, dir_fd=descriptor, follow_symlinks=False)
