"""The tools that `stockade setup` put under the home. Each part has a folder of its own, which never changes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from stockade.errors import HostError
from stockade.spec.document import Frozen
from stockade.spec.home import Home
from stockade.spec.records import read_record
from stockade.tools import pins
from stockade.tools.tree import QEMU_PACKAGE, Tree

SETUP = "Run `sudo stockade setup`."
PINNED_PARTS = ("debian", "runsc", "runc", "buildkit")
_RECORDED_PACKAGES = {"bubblewrap": "bubblewrap", "qemu": QEMU_PACKAGE}


class Part(Frozen):
    folder: str = Field(pattern=r"^[a-z]+-[0-9a-f]+$")
    version: str
    pin: str | None  # the digest of the pins that it was made from; None for a user's own program
    sha256: str = ""  # of a program's files
    packages: dict[str, str] = Field(default_factory=dict)  # of Debian's tree
    untried: bool = False


class Inventory(Frozen):
    version: Literal[1] = 1
    machine: str
    parts: dict[str, Part]

    def outdated(self) -> list[str]:
        """The parts that are missing, or were made from another release's pins."""
        held = {name: part.pin for name, part in self.parts.items()}
        return [name for name in PINNED_PARTS if held.get(name, "") not in (None, pins.digest(name))]


@dataclass(frozen=True)
class Tools:
    folder: Path
    parts: dict[str, Part]

    @property
    def tree(self) -> Tree:
        return Tree(self.part_folder("debian"))

    def part_folder(self, name: str) -> Path:
        return self.folder / self.parts[name].folder

    def program(self, name: str) -> Path:
        """runsc, runc or Firecracker, with whatever must lie beside it."""
        return self.part_folder(name) / name

    @property
    def builder_disk(self) -> Path:
        """The root file system of a build's jail."""
        if not (disk := builder_disk_in(self.part_folder("buildkit"))).exists():
            raise HostError(f"{disk} is missing.", f"Delete {disk.parent}, and run `sudo stockade setup`.")
        return disk

    def versions(self) -> dict[str, str]:
        packages = self.parts["debian"].packages
        versions = {name: part.version for name, part in self.parts.items()}
        return versions | {name: packages[package] for name, package in _RECORDED_PACKAGES.items()}

    def notices(self) -> list[str]:
        return [
            f"{name} {part.version} is this host's own, and Stockade has not been tried with that version."
            for name, part in self.parts.items()
            if part.untried
        ]


def builder_disk_in(folder: Path) -> Path:
    """Like a layer's, its name changes with its content."""
    return folder / f"{folder.name}.erofs"


def inventory_file(folder: Path) -> Path:
    return folder / "tools.json"


def read_inventory(folder: Path) -> Inventory | None:
    return read_record(inventory_file(folder), Inventory)


def installed_tools(home: Home | None = None) -> Tools:
    folder = (home or Home.from_environment()).tools.resolve()
    if not (inventory := read_inventory(folder)):
        raise HostError(f"Stockade's tools are not in {folder}.", SETUP)
    if outdated := inventory.outdated():
        raise HostError(
            f"The tools in {folder} are not those of this release of Stockade: {', '.join(outdated)}.", SETUP
        )
    return Tools(folder, inventory.parts)
