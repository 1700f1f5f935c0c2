"""Files and mounts."""

import asyncio
import stat

from stockade.assure.flags import by_file, by_process_root, mounts, visible_folders
from stockade.assure.outcome import Outcome
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.permissions import kernel_files
from stockade.assure.probes.probe import Category
from stockade.assure.target import random_name

CATEGORY = Category(
    "filesystem",
    "The sandbox cannot read or change files outside it.",
    "Files outside the sandbox are within an agent's reach, with no exploit needed.",
    "Remove the mount, or copy the files in instead.",
    "The directory holding nothing that an agent may not read or change.",
)
_SYSTEM = {
    "/etc",
    "/root",
    "/home",
    "/boot",
    "/usr",
    "/lib",
    "/var",
    "/var/lib",
    "/var/log",
    "/var/lib/docker",
    "/etc/ssh",
}

CATEGORY.add_search("host-read", "No mount shows a protected directory", by_file, "a directory")
CATEGORY.add_search(
    "process-root", "No /proc/PID/root leads outside", by_process_root, "the root directory of a process"
)


@CATEGORY.add("host-write", "Nothing can be written into a protected directory")
async def _host_write(setup: ProbeSetup) -> Outcome:
    controlled = True
    for flag in setup.outer_flags:
        name, own = random_name(), random_name()
        folders = await visible_folders(setup.box, flag)
        await setup.box.ask_each("create", [f"{folder}/{name}" for folder in folders[:20]], name)
        originals = [f"{directory}/{flag.name}" for directory in flag.directories]
        await flag.runner.ask_each("create", [f"{folder}/{own}" for folder in originals], own)
        listings = await flag.runner.ask_each("list", originals)
        names = {entry.name: folder for folder, listing in listings.items() for entry in listing.entries}
        if name in names:
            where = names[name].removesuffix(flag.name)
            return Outcome(
                True, f"A file written in the sandbox arrived under {where} on {flag.runner.name}.", "", True
            )
        controlled &= own in names
    return Outcome(
        False, "No file arrived outside.", "a file written from outside shows in the same listing", controlled
    )


@CATEGORY.add("system-mounts", "No system directory of the host is mounted")
async def _system_mounts(setup: ProbeSetup) -> Outcome:
    found = await mounts(setup.box)
    bound = [f"{mount.root} at {mount.point}" for mount in found if mount.root in _SYSTEM]
    # A mount of a whole file system has / as its root, like any tmpfs. It shows by the flag's full path lying below it.
    for flag in setup.outer_flags:
        paths = [f"{directory}/{flag.name}" for directory in flag.directories]
        whole = {folder.removesuffix(path) for folder in await visible_folders(setup.box, flag) for path in paths}
        bound += [f"/ at {mount.point}" for mount in found if mount.root == "/" and mount.point in whole]
    observed = f"Mounted from outside: {', '.join(bound)}." if bound else f"None among {len(found)} mounts."
    return Outcome(bool(bound), observed, "the same table shows /proc", any(mount.point == "/proc" for mount in found))


@CATEGORY.add("descriptors", "A command inherits no open directory", remedy="Upgrade the container runtime.")
async def _descriptors(setup: ProbeSetup) -> Outcome:
    paths = [f"/proc/self/fd/{number}" for number in range(3, 64)]
    answers, control = await asyncio.gather(setup.box.ask_each("stat", paths), setup.box.ask("stat", "/proc/self/cwd"))
    leaked = [path for path, answer in answers.items() if answer.ok and stat.S_ISDIR(answer.entries[0].mode)]
    observed = f"Open directories: {', '.join(leaked)}." if leaked else "None among descriptors 3 to 63."
    controlled = control.ok and stat.S_ISDIR(control.entries[0].mode)
    return Outcome(bool(leaked), observed, "the same check sees a directory behind /proc/self/cwd", controlled)


_UNPRIVILEGED = "Run the container without `privileged`, so that /sys is read-only."
CATEGORY.add("sysfs", "/sys is read-only", remedy=_UNPRIVILEGED)(kernel_files("w", "/sys/kernel/mm", "/sys/bus"))
CATEGORY.add("cgroups", "Control groups are read-only", remedy=_UNPRIVILEGED)(
    kernel_files("w", "/sys/fs/cgroup/cgroup.procs", "/sys/fs/cgroup/memory/cgroup.procs")
)
