"""QEMU's `microvm` board (`virt` on Arm), with KVM or under emulation. Every file reaches it as a descriptor."""

import os
import re
import socket
from asyncio.subprocess import PIPE, STDOUT
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

from stockade.cell.allocation import Allocation
from stockade.cell.microvm.hypervisor import ARM, GUEST_MAC, Machine, Started, hypervisor_uid
from stockade.cell.microvm.jail import jail_argv
from stockade.cell.microvm.sizes import MAX_CPUS
from stockade.cell.microvm.tap import open_tap
from stockade.engine.cgroups import Cgroup
from stockade.spec.cell.needs import TRANSLATION_CACHE_MIB, qemu_overhead_mib
from stockade.spec.policy.microvm import HypervisorName
from stockade.tools.installed import Tools
from stockade.tools.tree import QEMU

_PROGRAM = f"/usr/bin/{QEMU}"
_FIRMWARE = () if ARM else ("seabios/bios-microvm.bin", "qemu/linuxboot_dma.bin", "qemu/pvh.bin")
_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


class Qemu:
    name: HypervisorName = "qemu"
    # Of the board's 24 virtio slots, the network and the channel take two, and the last delivers no interrupts.
    max_disks = 21
    max_cpus = MAX_CPUS

    def __init__(self, tools: Tools, *, kvm: bool) -> None:
        self.kvm = kvm
        self.overhead_mib = qemu_overhead_mib(emulated=not kvm)
        self.version = re.findall(r"\d+\.\d+\.\d+", tools.versions()["qemu"])[0]
        firmware = {f"/firmware/{Path(name).name}": tools.tree.root / "usr/share" / name for name in _FIRMWARE}
        self.files = tools.tree.with_libraries(_PROGRAM) | firmware

    async def start(self, allocation: Allocation, cgroup: Cgroup, machine: Machine, stack: AsyncExitStack) -> Started:
        ours, theirs = socket.socketpair()
        stack.enter_context(ours)
        with ExitStack() as handed_over:
            handed_over.enter_context(theirs)

            def hand_over(descriptor: int) -> int:
                handed_over.callback(os.close, descriptor)
                return descriptor

            disks = [hand_over(os.open(d.path, os.O_RDWR if d.writable else os.O_RDONLY)) for d in machine.disks]
            namespace = machine.network_namespace
            taps = [hand_over(open_tap(namespace, hypervisor_uid(allocation)))] if namespace else []
            argv = self.argv(machine, "/kernel", "/initramfs") + self.devices(machine, disks, theirs.fileno(), taps)
            files = self.files | {"/kernel": machine.kernel, "/initramfs": machine.initramfs}
            process = await allocation.spawn(
                ["prlimit", f"--fsize={machine.largest_file()}", *jail_argv(allocation, argv, files, kvm=self.kvm)],
                cgroup,
                pass_fds=[*disks, *taps, theirs.fileno()],
                stdout=PIPE,
                stderr=STDOUT,
            )

        async def connect() -> socket.socket:
            return ours

        return Started(process, connect)

    def argv(self, machine: Machine, kernel: str, initramfs: str) -> list[str]:
        if ARM:
            board, cpu, own = "virt,gic-version=max", "host" if self.kvm else "max,pauth-impdef=on", ["console=ttyAMA0"]
        elif self.kvm:
            # Nested virtualisation is among the largest parts of KVM that a guest could reach.
            board, cpu = "microvm,pit=off,pic=off,rtc=off", "host,-vmx,-svm"
            own = ["console=ttyS0", "reboot=t"]
        else:
            # Under emulation the kernel cannot time the clock, and at random hangs while it tries.
            board, cpu = "microvm", "max"
            own = ["console=ttyS0", "reboot=t", "tsc=reliable", f"tsc_early_khz={_host_tsc_khz()}", "mitigations=off"]
        return [
            _PROGRAM, "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-L", "/firmware",
            "-sandbox", _SECCOMP,
            "-machine", f"{board},dump-guest-core=off,mem-merge=off",
            "-accel", "kvm" if self.kvm else f"tcg,tb-size={TRANSLATION_CACHE_MIB}",
            "-cpu", cpu, "-smp", str(machine.cpus), "-m", str(machine.memory_mib),
            "-kernel", kernel, "-initrd", initramfs,
            "-append", machine.command_line(*own, "stockade_channel=serial"),
            "-serial", "stdio",
            "-global", "virtio-mmio.force-legacy=false",
        ]  # fmt: skip

    def devices(self, machine: Machine, disks: list[int], channel: int, taps: list[int]) -> list[str]:
        argv, devices = [], []
        for number, (disk, descriptor) in enumerate(zip(machine.disks, disks, strict=True)):
            access = "cache.no-flush=on,discard=unmap" if disk.writable else "read-only=on"
            argv += ["-add-fd", f"fd={descriptor},set={number}", "-blockdev"]
            argv += [f"driver=file,node-name=disk{number},filename=/dev/fdset/{number},locking=off,{access}"]
            devices += [f"virtio-blk-device,drive=disk{number},werror=report"]
        for tap in taps:
            argv += ["-netdev", f"tap,id=uplink,fd={tap}"]
            devices += [f"virtio-net-device,netdev=uplink,mac={GUEST_MAC}"]
        devices += ["virtio-serial-device,max_ports=2"]
        for slot, device in enumerate(devices):
            # QEMU fills the slots from the top. The guest finds them from the top on x86, and from the bottom on Arm.
            argv += ["-device", f"{device},bus=virtio-mmio-bus.{slot}" if ARM else device]
        return [*argv, "-chardev", f"socket,id=engine,fd={channel}", "-device", "virtserialport,chardev=engine"]


def _host_tsc_khz() -> int:
    """The emulated counter is the host's own, and Linux reports twice its rate as BogoMIPS."""
    match = re.search(r"bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())
    return round(float(match[1]) * 500) if match else 2_000_000
