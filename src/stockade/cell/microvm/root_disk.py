"""Builds the guest's read-only root. The engine, which changes far more often, rides in the initramfs."""

import asyncio
import hashlib
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from stockade.cell.microvm.store import BUILD_FIX, GuestStore, Root
from stockade.cell.microvm.tool_runner import ToolRunner
from stockade.errors import HostError
from stockade.tools.archive import known_archive
from stockade.tools.installed import Tools
from stockade.tools.roots import Roots

_RUNTIMES = ("runc", "runsc")
_LAYOUT = 2  # raise it when `_finish` changes what it leaves


def current_root(store: GuestStore, tools: Tools) -> Root:
    """The root, if it was made from these tools. An older one would run another gVisor than the host does."""
    root = store.root()
    if root.recipe != _recipe(tools, root.extra_packages):
        raise HostError("The microVM's guest was made from other tools than this host now has.", BUILD_FIX)
    return root


async def build_root(
    runner: ToolRunner, store: GuestStore, extra_packages: tuple[str, ...], say: Callable[[str], Awaitable[None]]
) -> Root:
    tools, current = runner.tools, store.load("root", Root)
    recipe = _recipe(tools, extra_packages)
    if current and current.recipe == recipe and await asyncio.to_thread(store.intact, current):
        return current

    await say(f"Building the guest's root, with runsc {tools.parts['runsc'].version}")
    tree, disk, busybox = (runner.directory / name for name in ("root", "root.erofs", "busybox"))
    if extra_packages:
        roots = Roots(tools.tree, known_archive(runner.home), runner.directory)
        await runner.run_command("mmdebstrap", roots.guest(tree, extra_packages))
    else:
        tree.mkdir()
        await runner.run("tar", "--extract", "--numeric-owner", "--xattrs", "-f", tools.tree.guest_archive, "-C", tree)
    listing = await runner.text("dpkg-query", f"--admindir={tree}/var/lib/dpkg", "-Wf", "${Package} ${Version}\n")
    await asyncio.to_thread(_finish, tree, tools)
    shutil.copyfile(tree / "usr/bin/busybox", busybox)
    await runner.run("mkfs.erofs", "--quiet", disk, tree)
    runtimes = {name: tools.parts[name].version for name in _RUNTIMES}
    root = Root(
        recipe=recipe,
        disk=await asyncio.to_thread(store.add, disk),
        busybox=store.add(busybox),
        extra_packages=extra_packages,
        packages=dict(line.split() for line in listing.splitlines()) | runtimes,
    )
    store.save("root", root)
    return root


def _recipe(tools: Tools, extra_packages: tuple[str, ...]) -> str:
    parts = [tools.parts[name].folder for name in ("debian", *_RUNTIMES)]
    return hashlib.sha256(repr((_LAYOUT, parts, extra_packages)).encode()).hexdigest()


def _finish(tree: Path, tools: Tools) -> None:
    for name in _RUNTIMES:
        # First on the guest's PATH, and over any runc that an extra package brought.
        shutil.copytree(tools.part_folder(name), tree / "usr/sbin", dirs_exist_ok=True)
    (tree / "etc/hostname").write_text("guest\n")
    (tree / "etc/hosts").write_text("127.0.0.1 localhost guest\n::1 localhost\n")
    (tree / "etc/resolv.conf").write_text("nameserver 169.254.77.1\n")
    (tree / "etc/machine-id").unlink(missing_ok=True)
    (tree / "usr/lib/modules").mkdir(exist_ok=True)
