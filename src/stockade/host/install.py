"""Brings the home's tools up to this release's pins, making only the parts that are missing or outdated."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from anyio import to_thread

from stockade.host import debian_tools, own_programs
from stockade.host.find_archive import find_archive
from stockade.host.go_tools import GoBuilder
from stockade.host.pack import unpack_tools
from stockade.host.steps import step, together
from stockade.inputs.images.tools import say
from stockade.spec.document import Frozen
from stockade.spec.home import Home
from stockade.spec.records import read_record
from stockade.tools import pins
from stockade.tools.archive import Archive, archive_file
from stockade.tools.installed import Inventory, Part, inventory_file, read_inventory
from stockade.tools.tree import MACHINE, Tree


@dataclass(frozen=True)
class Wishes:
    archives: Sequence[str] = ()
    pack: Path | None = None
    update: bool = False  # take Debian's packages anew
    own: Mapping[str, Path | None] = field(default_factory=dict)  # None gives a user's own program up


async def install_tools(home: Home, wishes: Wishes) -> None:
    """If anything fails, the tools stay as they were."""
    home.tools.mkdir(parents=True, exist_ok=True)
    folder = home.tools.resolve()
    with _one_at_a_time(folder), _scratch(folder) as scratch:
        installation = _Installation(home, folder, scratch, wishes)
        await installation.make_parts()
        installation.publish()


def prune_tools(home: Home) -> None:
    """Remove the parts that newer ones replaced. Call it while nothing runs."""
    with _one_at_a_time(home.tools):
        inventory = read_inventory(home.tools)
        assert inventory
        for folder in set(home.tools.glob("*-*")) - {home.tools / part.folder for part in inventory.parts.values()}:
            shutil.rmtree(folder)


class _Installation:
    def __init__(self, home: Home, folder: Path, scratch: Path, wishes: Wishes) -> None:
        self._home, self._folder, self._scratch, self._wishes = home, folder, scratch, wishes
        self._archive: Archive | None = None
        inventory = read_inventory(folder) or Inventory(machine=MACHINE, parts={})
        unwanted = {*inventory.outdated(), *(["debian"] if wishes.update else [])}
        self._parts = {
            name: part
            for name, part in inventory.parts.items()
            if name not in unwanted and (folder / part.folder).is_dir()
        }

    async def make_parts(self) -> None:
        wishes, scratch = self._wishes, self._scratch
        if wishes.pack:
            async with step(f"Unpacking {wishes.pack}"):
                own = {name: part for name, part in self._parts.items() if part.pin is None}
                self._parts = await to_thread.run_sync(unpack_tools, wishes.pack, scratch) | own
        if wishes.archives:
            self._find_archive()
        is_new_tree = "debian" not in self._parts
        if is_new_tree:
            tree = Tree(self._new_folder("debian"))
            self._parts["debian"] = await debian_tools.make_tree(self._find_archive(), tree, scratch)
        tree = Tree(self._location(self._parts["debian"]))
        for name, given in wishes.own.items():
            self._take_own(name, given, tree)

        async def add_roots() -> None:
            if is_new_tree:
                await debian_tools.add_roots(self._find_archive(), tree, scratch)

        async def build_programs() -> None:
            for name in [name for name in ("runsc", "runc", "buildkit") if name not in self._parts]:
                made = self._new_folder(name)
                await GoBuilder(tree, scratch, self._find_archive().proxies).build(name, made)
                self._parts[name] = _program_part(made, pins.version(name), pins.digest(name))

        await together(add_roots, build_programs)

    def publish(self) -> None:
        for part in self._parts.values():
            if not (self._folder / part.folder).exists():
                (self._scratch / part.folder).rename(self._folder / part.folder)
                os.sync()  # a record must not outlast, in a power cut, the files that it names
        if self._archive:
            self._replace(archive_file(self._home), self._archive, 0o600)
        # The warden's PATH holds this link alone.
        (self._scratch / "bin").symlink_to(f"{self._parts['debian'].folder}/bin")
        (self._scratch / "bin").replace(self._home.tools_bin)
        self._replace(inventory_file(self._folder), Inventory(machine=MACHINE, parts=self._parts), 0o644)

    def _take_own(self, name: str, given: Path | None, tree: Tree) -> None:
        held = self._parts.get(name)
        if given:
            made = self._new_folder(name)
            version = own_programs.take_in(name, given, made, tree)
            part = _program_part(made, version, None, untried=not own_programs.is_tried(name, version))
            self._parts[name] = held if held and held.sha256 == part.sha256 else part
        elif held and held.pin is None:
            del self._parts[name]

    def _find_archive(self) -> Archive:
        if not self._archive:
            earlier = read_record(archive_file(self._home), Archive)
            remembered = [address for address in (earlier.main, earlier.security) if address] if earlier else []
            self._archive = find_archive(self._wishes.archives or remembered)
            if not self._archive.security:
                say("Warning: Debian's security updates were not found. Give their address with another --archive.")
        return self._archive

    def _new_folder(self, name: str) -> Path:
        return self._scratch / f"{name}-{secrets.token_hex(6)}"

    def _location(self, part: Part) -> Path:
        return self._folder / part.folder if (self._folder / part.folder).exists() else self._scratch / part.folder

    def _replace(self, path: Path, record: Frozen, mode: int) -> None:
        with open(os.open(draft := self._scratch / path.name, os.O_WRONLY | os.O_CREAT, mode), "w") as file:
            file.write(record.model_dump_json(indent=1))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _program_part(folder: Path, version: str, pin: str | None, *, untried: bool = False) -> Part:
    content = hashlib.sha256()
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        content.update(file.read_bytes())
    return Part(folder=folder.name, version=version, pin=pin, sha256=content.hexdigest(), untried=untried)


@contextlib.contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    with open(os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another set-up of this home to end ...")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    scratch = folder / "unfinished"
    shutil.rmtree(scratch, ignore_errors=True)  # a set-up that was killed leaves it
    scratch.mkdir(mode=0o700)  # it holds setuid programs for a while
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
