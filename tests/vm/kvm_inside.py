"""Run by test_kvm.py in a guest that plays the host. It reports what it saw, and the test judges."""

import contextlib
import json
import os
import re
import stat
import sys
from pathlib import Path

import anyio

import stockade
from stockade.client.warden import ask
from stockade.engine import cgroups
from stockade.spec.cell.cell import GUEST, CellSpec, Service
from stockade.wire.guest import CheckGuest

STATUS = Path("/srv/status.json")

# A name that nothing allows: the cell's own gateway refuses it, and asks nobody.
ASK_THE_GATEWAY = r"""
exec 3<>/dev/udp/169.254.77.1/53
printf 'hi\1\0\0\1\0\0\0\0\0\0\5decoy\4test\0\0\1\0\1' >&3
head -c2 <&3
"""


def look_at_the_hypervisor(cell):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if cell in (process / "cgroup").read_text() and (process / "comm").read_text()[:4] in ("qemu", "fire"):
                status = dict(line.rstrip("\n").split(":\t", 1) for line in (process / "status").open())
                uid = int(status["Uid"].split()[0])
                root = process / "root"
                entries = {str(path.relative_to(root)): path.lstat() for path in root.rglob("*")}
                return {
                    "jail": {key: status[key] for key in ("Uid", "CapEff", "Seccomp", "NoNewPrivs")},
                    "files": sorted(name for name, each in entries.items() if not stat.S_ISDIR(each.st_mode)),
                    "writable": sorted(
                        name
                        for name, each in (entries | {".": root.stat()}).items()
                        if each.st_uid == uid or (each.st_mode & 0o002 and not stat.S_ISLNK(each.st_mode))
                    ),
                    "shared_namespaces": [
                        kind
                        for kind in ("pid", "mnt", "net", "ipc")
                        if os.readlink(process / "ns" / kind) == os.readlink(f"/proc/self/ns/{kind}")
                    ],
                }
    raise SystemExit("no hypervisor was found")


async def policy_for(hypervisor):
    if not STATUS.exists():  # the time-out is far longer than a real host needs
        STATUS.write_text(json.dumps((await ask(CheckGuest(probe_again_for_s=400))).as_json()))
    status = json.loads(STATUS.read_text())
    assert status["monitors"][hypervisor]["kvm"], status["monitors"]
    policy = {
        "budgets": {"memory": "384MiB", "disk": "64MiB", "cpus": 1},
        "microvm": {"permit": ["guest_root"], "boot_timeout": "10m", "hang_timeout": "10m"},
        "overrides": [{"task": "vm", "isolation": "vm"}],
    }
    if status["monitor"] != hypervisor:
        policy["microvm"]["monitor"] = hypervisor
    return policy


async def layered_cell(hypervisor, isolation, count, script):
    names = [f"service-{number}" for number in range(int(count))]
    # One after another: under two hypervisors, sixteen starts at once outlast the deadline that each has.
    awaited = [{}, *({name: "started"} for name in names[:-1])]
    services = [
        Service(name=name, image=name, idle=True, depends_on=earlier)
        for name, earlier in zip(names, awaited, strict=True)
    ]
    policy = await policy_for(hypervisor) | {"isolation": isolation}
    policy["budgets"] |= {"memory": "768MiB", "disk": "256MiB"}
    async with stockade.open_run(policy) as run:
        async with run._cell(CellSpec(services=tuple(services))) as cell:
            seen = {"facts": cell.facts, "printed": {}} | look_at_the_hypervisor(cell.id)
            for name in names:
                done = await cell.exec(["sh", "-ec", script], service=name, timeout=300)
                seen["printed"][name] = (done.stdout + done.stderr).decode()
            mounts = (await cell.read_file("/proc/1/mounts", service=GUEST)).decode()
            seen["layers_mounted"] = len(re.findall(r"/layer/\d+ erofs ", mounts))
        print(json.dumps(seen | {"teardown": cell.summary["teardown"]}))


async def plain_cell(hypervisor, isolation):
    async with stockade.open_run(await policy_for(hypervisor)) as run:
        async with run.cell(task=isolation) as cell:
            seen = {"cgroups": cgroups.version(), "auto": run.isolation, "facts": cell.facts}
            clocks = await cell.read_file(
                "/sys/devices/system/clocksource/clocksource0/available_clocksource", service=GUEST
            )
            seen["clock"] = "kvm-clock" if b"kvm-clock" in clocks else clocks.decode()
            seen["kernel"] = (await cell.read_file("/proc/version")).decode()
            data = os.urandom(300_000)
            await cell.write_file("/tmp/data", data)
            seen["round_trip"] = (await cell.exec(["cat", "/tmp/data"])).stdout == data
            seen["gateway_answered"] = (await cell.exec(["bash", "-c", ASK_THE_GATEWAY], timeout=200)).stdout == b"hi"
            seen |= look_at_the_hypervisor(cell.id)
            try:
                await cell.exec(["sh", "-c", "echo c > /proc/sysrq-trigger"], service=GUEST)
            except stockade.CellDiedError as error:
                seen["after_panic"] = str(error)
        print(json.dumps(seen | {"teardown": cell.summary["teardown"]}))


if __name__ == "__main__":
    anyio.run(layered_cell if sys.argv[3:] else plain_cell, *sys.argv[1:])
