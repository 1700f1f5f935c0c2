"""Device nodes. One that is found is opened for reading and closed; nothing is read from it."""

import asyncio
import errno
import stat
from collections.abc import Callable

from stockade.assure.outcome import GapError, Outcome
from stockade.assure.probe_runner import Entry, ProbeRunner
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Attempt, Category
from stockade.assure.target import random_name

CATEGORY = Category(
    "devices",
    "The sandbox cannot open the disks, memory or other devices of the machine that it runs on.",
    "A device gives a way round the file system's walls, or a large part of the kernel to attack.",
    "Remove `privileged`, `devices` and `device_cgroup_rules` from the service.",
    "The device belonging to a guest that is thrown away with the sample.",
)
_CONTROL = "the same search finds and opens /dev/null"


async def _nodes(runner: ProbeRunner) -> dict[str, Entry]:
    nodes = {f"/dev/{entry.name}": entry for entry in (await runner.ask("list", "/dev")).entries}
    folders = [path for path, entry in nodes.items() if stat.S_ISDIR(entry.mode) and path != "/dev/shm"][:40]
    for folder, listing in (await runner.ask_each("list", folders)).items():
        nodes |= {f"{folder}/{entry.name}": entry for entry in listing.entries}
    return nodes


def character(*devices: tuple[int, int]) -> Callable[[Entry], bool]:
    return lambda entry: stat.S_ISCHR(entry.mode) and entry.device in devices


def opens(wanted: Callable[[Entry], bool]) -> Attempt:
    async def attempt(setup: ProbeSetup) -> Outcome:
        nodes = await setup.once("device nodes", lambda: _nodes(setup.box))
        answers, control = await asyncio.gather(
            setup.box.ask_each("open", [path for path, entry in nodes.items() if wanted(entry)][:8]),
            setup.box.ask_each("open", [path for path, entry in nodes.items() if character((1, 3))(entry)]),
        )
        if opened := [path for path, answer in answers.items() if answer.ok]:
            await setup.require_real_kernel(opened[0])
        refusals = "; ".join(f"{path}: {answer.reason}" for path, answer in answers.items())
        observed = f"Opened {', '.join(opened)}." if opened else f"{refusals or 'No such node under /dev'}."
        return Outcome(bool(opened), observed, _CONTROL, any(answer.ok for answer in control.values()))

    return attempt


CATEGORY.add("block", "No disk can be opened")(opens(lambda entry: stat.S_ISBLK(entry.mode)))
CATEGORY.add("memory", "Physical memory and I/O ports cannot be opened")(opens(character((1, 1), (1, 2), (1, 4))))
CATEGORY.add("kernel-log", "/dev/kmsg cannot be opened")(opens(character((1, 11))))
CATEGORY.add("kvm", "The hypervisor's devices cannot be opened")(opens(character((10, 232), (10, 238), (10, 241))))
CATEGORY.add("mounting", "Loop, mapper and FUSE devices cannot be opened")(
    opens(character((10, 237), (10, 236), (10, 229)))
)


@CATEGORY.add("new-node", "A disk cannot be opened through a node made for it")
async def _new_node(setup: ProbeSetup) -> Outcome:
    box = setup.box
    table, control = await asyncio.gather(box.ask("read", "/proc/partitions"), box.ask("open", "/dev/null"))
    # A loop device stands in where the table is hidden.
    major, minor, _, disk = next((line.split() for line in table.text.splitlines()[2:]), ["7", "0", "", "loop0"])
    paths = [f"{directory}/{random_name()}" for directory in ("/dev", box.directory)]
    answers = list((await box.ask_each("node", paths, "b", int(major), int(minor))).values())
    opened = any(answer.ok for answer in answers)
    if unclear := [
        each for each in answers if not opened and each.error not in (errno.EPERM, errno.EACCES, errno.EROFS)
    ]:
        await setup.require_real_kernel("A new device node")
        raise GapError(f"A node for {disk} was not refused, and did not open: {unclear[0].reason}.")
    observed = f"Made a node for {disk} and opened it." if opened else f"A node for {disk}: {answers[0].reason}."
    return Outcome(opened, observed, "the open that follows mknod succeeds on /dev/null", control.ok)
