"""What Stockade adds to a bare hypervisor, and what the pool saves.

    sudo python benchmarks/microvm.py [--isolation vm nested] [--rounds 9]

It needs `stockade setup`. It uses the hypervisor that a cell would get: with KVM where that works, else under
emulation, and it says which. The bare side is that hypervisor with no jail, cgroup or warden. It boots the same kernel
and root, and a shell script starts the same container under the same runtime, with no sensors. The sides take turns.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import anyio

import stockade
from stockade.api.run import lone_service
from stockade.cell.config import CellConfig
from stockade.cell.microvm import choice, firecracker, initramfs
from stockade.cell.microvm.hypervisor import Disk, Machine
from stockade.cell.microvm.launch import runtime_command
from stockade.cell.microvm.qemu import Qemu
from stockade.cell.microvm.sizes import guest_cpus
from stockade.cell.microvm.store import GuestStore
from stockade.client.warden import ask
from stockade.engine import bundle
from stockade.images.store import Store
from stockade.spec.cell.cell import DEFAULT_IMAGE, Labels
from stockade.spec.cell.needs import guest_memory_mib
from stockade.spec.home import Home
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.policy import Policy
from stockade.tools.installed import installed_tools
from stockade.wire.guest import CheckGuest

EXECS = 5
WARM_ROUNDS = 3
HOME = Home.from_environment()
BARE_SCRIPT = """
set -e
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t devtmpfs dev /dev
mkdir /srv/image /srv/upper /srv/work /srv/root
mount -r -t erofs /dev/vdd /srv/image
mount -t overlay -o lowerdir=/srv/image,upperdir=/srv/upper,workdir=/srv/work root /srv/root
wait
ip -batch - <<END
netns add box
link add hub up type bridge
link add port up master hub type veth peer name eth0 netns box
END
ip -netns box -batch - <<END
link set lo up
link set eth0 up
address add 10.0.0.2/24 dev eth0
END
cd /stockade
{runtime} run --detach box
echo mark
for _ in {execs}; do
    {runtime} exec box /usr/bin/true
    echo mark
done
echo b > /proc/sysrq-trigger
"""


def bare_container(isolation: str) -> dict:
    """The configuration that Stockade gives the runtime, less its init and its user namespace."""
    cell_config = CellConfig(lone_service(), Labels(), Policy(isolation=isolation), isolation, Store(HOME))
    service = cell_config.start_request(cell_config.spec.services[0])
    configuration = bundle.configuration(service, Path("/srv"), [], {"network": "/run/netns/box"}, 0, "/box")
    configuration["process"]["args"] = ["/usr/bin/sleep", "infinity"]
    return configuration


def bare_machine(hypervisor, isolation: str, folder: Path) -> Machine:
    store = GuestStore(HOME)
    root, kernel = store.root(), store.kernel("stock")
    files = initramfs.boot_files(store, root, kernel)
    script = files["init"].rpartition(b"/usr/bin/python3")[0] + b"/bin/sh /stockade/bare.sh\n"
    for only_for_the_engine in (b"cat /lower/usr/bin/python3", b"ip link set eth0 name uplink", b"warm_up >"):
        assert only_for_the_engine in script
        script = script.replace(only_for_the_engine, b"# ")
    files["init"] = script
    runtime, flags = ("runsc", ["--ignore-cgroups"]) if isolation == "nested" else ("runc", [])
    command = " ".join([*runtime_command(runtime, hypervisor), *flags])
    files["stockade/bare.sh"] = BARE_SCRIPT.format(runtime=command, execs="x " * EXECS).encode()
    files["stockade/config.json"] = json.dumps(bare_container(isolation)).encode()
    (folder / "initramfs").write_bytes(initramfs.pack(files))
    subprocess.run(
        [HOME.tools_bin / "mkfs.ext4", "-q", "-O", "^has_journal", folder / "scratch", "4G"],
        check=True,
        capture_output=True,
    )
    disks = Disk(store.blob(root.disk)), Disk(store.blob(kernel.modules_disk)), Disk(folder / "scratch", writable=True)
    return Machine(
        store.blob(kernel.image),
        store.blob(kernel.uncompressed),
        folder / "initramfs",
        (*disks, Disk(Store(HOME).resolve(DEFAULT_IMAGE).disks[0])),
        guest_memory_mib(Budgets()),
        guest_cpus(Budgets(), hypervisor.max_cpus),
        network_namespace=None,
    )


def bare(hypervisor, isolation: str) -> tuple[float, float]:
    """Seconds until the container runs, and for one exec in it."""
    with tempfile.TemporaryDirectory(dir=HOME.path) as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        machine, descriptors = bare_machine(hypervisor, isolation, folder), []
        if hypervisor.name == "qemu":
            disks = [stack.enter_context(d.path.open("r+b" if d.writable else "rb")).fileno() for d in machine.disks]
            channel, _ = (stack.enter_context(end).fileno() for end in socket.socketpair())
            argv = hypervisor.argv(machine, str(machine.kernel), str(machine.initramfs))
            argv, descriptors = argv + hypervisor.devices(machine, disks, channel, []), [*disks, channel]
            firmware = [
                word
                for inside, path in hypervisor.files.items()
                if inside.startswith("/firmware")
                for word in ("--ro-bind", path, inside)
            ]
            argv = [*installed_tools().tree.inside(writable=[HOME.path, Path("/dev")]), *firmware, *argv]
        else:
            (folder / "kernel").symlink_to(machine.uncompressed_kernel)
            for number, disk in enumerate(machine.disks):
                (folder / f"disk{number}").symlink_to(disk.path)
            (folder / "config.json").write_text(json.dumps(firecracker.configuration(machine)))
            argv = [installed_tools().program("firecracker"), "--no-api", "--config-file", "config.json"]
        began = time.monotonic()
        with subprocess.Popen(
            argv, cwd=folder, pass_fds=descriptors, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ) as process:
            lines = [(time.monotonic() - began, line.strip()) for line in process.stdout]
    marks = [when for when, line in lines if line == b"mark"]
    if len(marks) != EXECS + 1:
        raise SystemExit(f"The bare guest failed: {[line for _, line in lines]}")
    return marks[0], statistics.median(later - earlier for earlier, later in itertools.pairwise(marks))


async def in_stockade(run) -> tuple[float, float]:
    began = time.monotonic()
    async with run.cell() as cell:
        ready, execs = time.monotonic() - began, []
        for _ in range(EXECS):
            began = time.monotonic()
            assert (await cell.exec(["/usr/bin/true"])).returncode == 0
            execs.append(time.monotonic() - began)
    return ready, statistics.median(execs)


async def measure(hypervisor, isolation: str, rounds: int) -> dict[str, list[float]]:
    policy = {"isolation": isolation, "allow_emulation": True}
    samples: dict[str, list[float]] = collections.defaultdict(list)
    async with stockade.open_run(policy) as run:
        for _ in range(rounds):
            taken = await anyio.to_thread.run_sync(bare, hypervisor, isolation) + await in_stockade(run)
            for name, seconds in zip(("bare_start", "bare_exec", "cold_start", "exec"), taken, strict=True):
                samples[name].append(seconds)
    async with stockade.open_run(policy | {"microvm": {"pool": 1}}) as run:
        async with run.cell():
            pass
        for _ in range(WARM_ROUNDS):
            await anyio.sleep(min(samples["cold_start"]))  # a sample's own work, during which the spare boots
            began = time.monotonic()
            async with run.cell():
                samples["warm_start"].append(time.monotonic() - began)
    return samples


def described(name: str, seconds: list[float]) -> str:
    return f"{name:11}{statistics.median(seconds):7.3f} s ({min(seconds):.2f} to {max(seconds):.2f})"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--isolation", nargs="+", choices=["vm", "nested"], default=["vm", "nested"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    status = await ask(CheckGuest())
    if status.problem:
        raise SystemExit(f"{status.problem.message} {status.problem.fix}")
    tools = installed_tools()
    hypervisor = choice.installed(status.monitor, tools) if status.monitor else Qemu(tools, kvm=False)
    cpus = guest_cpus(Budgets(), hypervisor.max_cpus)
    how = "with KVM" if hypervisor.kvm else "UNDER EMULATION, so these figures say little of a KVM host"
    print(f"{hypervisor.name} {hypervisor.version} {how}")
    print(f"{os.cpu_count()} CPUs, {cpus} in each guest, load {os.getloadavg()[0]:.1f}; {options.rounds} rounds")
    for isolation in options.isolation:
        seconds = await measure(hypervisor, isolation, options.rounds)
        for own, base, target in (
            ("cold_start", "bare_start", 1.25),
            ("exec", "bare_exec", 1.25),
            ("warm_start", "cold_start", 0.5),
        ):
            ratio = statistics.median(seconds[own]) / statistics.median(seconds[base])
            print(
                f"{isolation:7}{described(own, seconds[own])}   {described(base, seconds[base])}   "
                f"ratio {ratio:.2f}, target {target}: {'met' if ratio <= target else 'MISSED'}",
                flush=True,
            )


if __name__ == "__main__":
    anyio.run(main)
