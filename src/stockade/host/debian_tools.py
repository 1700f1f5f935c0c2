"""Makes the tools that come from Debian: their tree, the guest's kernel and root, and the default image."""

import re
import shutil
import time
from pathlib import Path

from anyio import to_thread

from stockade.host.bootstrap import bootstrap
from stockade.host.steps import run, step
from stockade.tools import pins
from stockade.tools.apt import private_apt
from stockade.tools.archive import Archive
from stockade.tools.installed import Part
from stockade.tools.roots import Roots
from stockade.tools.tree import ARCHITECTURE, Tree

_FIX = "Check that this host reaches Debian's archive and has 4 GB free, then run `sudo stockade setup` again."


async def make_tree(archive: Archive, tree: Tree, scratch: Path) -> Part:
    """`tree` lies in `scratch`."""
    first = Tree(scratch / "bootstrap")
    async with step("Fetching Debian's installer and checking its signature"):
        await to_thread.run_sync(bootstrap, archive, first, abandon_on_cancel=True)
    async with step("Installing QEMU and the other tools"):
        tree.folder.mkdir()
        await run(Roots(first, archive, scratch).tools(tree.root), "The tools could not be installed", _FIX)
        shutil.rmtree(tree.root / "dev")
        tree.make_usable()
    database = tree.root / "var/lib/dpkg"
    query = [*tree.inside(readable=[database]), "dpkg-query", f"--admindir={database}", "--show"]
    listing = await run(query, "The tools do not run", _FIX)
    packages = {name.partition(":")[0]: version for name, version in map(str.split, listing.splitlines())}
    release = (tree.root / "etc/debian_version").read_text().strip()
    version = f"{release} of {time.strftime('%Y-%m-%d', time.gmtime())}"
    return Part(folder=tree.folder.name, version=version, pin=pins.digest("debian"), packages=packages)


async def add_roots(archive: Archive, tree: Tree, scratch: Path) -> None:
    """Kept as archives, so that a host that is offline can make its guest and its default image from them."""
    roots = Roots(tree, archive, scratch)
    async with step("Making the default image's files"):
        await run(roots.image(tree.image_archive), "The default image could not be made", _FIX)
    async with step("Making the guest's files and fetching its kernel"):
        await run(roots.guest(tree.guest_archive), "The guest's root could not be made", _FIX)
        await _fetch_kernel(archive, tree, scratch / "apt")


async def _fetch_kernel(archive: Archive, tree: Tree, folder: Path) -> None:
    apt = private_apt(tree, folder, archive.sources(pins.DEBIAN), archive.proxies)
    failed = "The guest's kernel could not be fetched"
    await run([*apt, "apt-get", "--quiet=2", "update"], failed, _FIX)
    # Newer releases keep a kernel and its modules in separate packages.
    ask = ["apt-cache", "depends", "--recurse", "--important", f"linux-image-cloud-{ARCHITECTURE}"]
    names = re.findall(r"^linux-(?:image|binary|modules|base)-\d\S+", await run([*apt, *ask], failed, _FIX), re.M)
    await run([*apt, "apt-get", "--quiet=2", "download", *names], failed, _FIX)
    tree.kernel_packages.mkdir()
    for package in (folder / "archives").glob("*.deb"):
        package.rename(tree.kernel_packages / package.name)
