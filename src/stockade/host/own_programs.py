"""Takes in a user's own runsc, runc or Firecracker, unless its version is known not to work."""

import re
import shutil
import subprocess
from pathlib import Path

from stockade.errors import InputError
from stockade.tools import pins
from stockade.tools.tree import Tree

_COMPANIONS = {"runsc": "gvisor-bin", "firecracker": "jailer"}
_TRIED_FIRECRACKER = "1.16.1"
_CURES = {
    "runsc": "Name a release of December 2026 or later, or give `--runsc pinned`.",
    "runc": "Name runc 1.1.12 or later, or give `--runc pinned`.",
    "firecracker": f"Name Firecracker {_TRIED_FIRECRACKER} or later, with its jailer, or give `--firecracker none`.",
}


def take_in(name: str, given: Path, folder: Path, tree: Tree) -> str:
    """Copy the program into `folder`, so that a later change to the host cannot change it. Returns its version."""
    folder.mkdir()
    try:
        source = given.resolve(strict=True)
        shutil.copyfile(source, folder / name)
        if name in _COMPANIONS and (companion := source.with_name(_COMPANIONS[name])).is_dir():
            # As with the pinned runsc, no helper that stays beside each sandbox as the host's root.
            shutil.copytree(companion, folder / companion.name, ignore=shutil.ignore_patterns("runsc-fd-parking"))
        elif name == "firecracker":
            # Upstream's release ends both names with the version.
            shutil.copyfile(source.with_name(source.name.replace(name, "jailer")), folder / "jailer")
    except OSError as error:
        raise InputError(f"--{name}: {error.filename}: {error.strerror}.", _CURES[name]) from None
    for file in folder.rglob("*"):
        file.chmod(0o755)
    version = _version(folder / name, name, given, tree)
    if name == "firecracker" and (jailers := _version(folder / "jailer", name, given, tree)) != version:
        raise InputError(f"{given} is Firecracker {version}, but its jailer is {jailers}.", _CURES[name])
    if fault := known_fault(name, version):
        raise InputError(f"{given} is {name} {version}, which {fault}.", _CURES[name])
    return version


def is_tried(name: str, version: str) -> bool:
    return version == (_TRIED_FIRECRACKER if name == "firecracker" else pins.version(name))


def known_fault(name: str, version: str) -> str | None:
    if name == "runsc":
        dated = re.search(r"20\d{6}", version)
        if not dated or dated[0] >= "20261203":
            return None
        if dated[0] < "20240101":
            return "starts no cell: its control server refuses a sandbox in a user namespace"
        if dated[0] < "20250101":
            return "loses writes made through hard links, and has no setuid programs"
        return "is older than the flags and the trace points that Stockade uses"
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if name == "runc":
        return "predates the fix for a published escape, CVE-2024-21626" if release < (1, 1, 12) else None
    if release < (1, 14, 4) or release == (1, 15, 0):
        return "lacks published security fixes"
    return "starts no cell: its jailer cannot open the cell's network namespace" if release == (1, 16, 0) else None


def _version(program: Path, name: str, given: Path, tree: Tree) -> str:
    """Asked inside the tree, since builds and the guest have only Debian's libraries to offer it."""
    argv = [*tree.inside(readable=[program.parent]), str(program), "--version"]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if not (found := re.match(rf"{program.name} (?:version |v)(\S+)", done.stdout, re.IGNORECASE)):
        said = (done.stderr or done.stdout).strip()[:200]
        fix = f"Name a static build of {name} for this processor. {_CURES[name]}"
        raise InputError(f"{given} does not answer as {program.name} does to `--version`: {said!r}.", fix)
    return found[1]
