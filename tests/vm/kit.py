"""A copy of this Stockade and its tools, as files for an image, so that a guest can play the host."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

import stockade
from stockade.images.store import Store
from stockade.inputs.images.default import PYTHONS
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.home import Home
from stockade.tools import pins
from stockade.tools.installed import installed_tools

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
UNUSED = {"inspect-ai", "numpy", "pip", "pyarrow", "rich", "scipy", "typer"}  # large, and no part of a cell's life
LIBRARIES = {Requirement(line).name for line in PROJECT["dependencies"]} - UNUSED


def stage(root: Path, home: Home, script: Path) -> None:
    tools, python = installed_tools(home), root / "python"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    install += [f"--python-version={PYTHONS[pins.DEBIAN]}", f"--constraint={CHECKOUT}/requirements.txt"]
    subprocess.run([*install, f"--target={python}", *LIBRARIES], check=True)
    shutil.copytree(Path(stockade.__file__).parent, python / "stockade")
    shutil.copy(script, root / "inside.py")
    unwanted = shutil.ignore_patterns("probe-*", "archive.json", "*.tar.zst", "*.deb")
    for kept in ("guest", "programs", "images/names", "tools"):
        shutil.copytree(home.path / kept, root / "home" / kept, symlinks=True, copy_function=os.link, ignore=unwanted)
    [disk] = Store(home).resolve(DEFAULT_IMAGE).disks
    (root / "home/images/disks").mkdir()
    os.link(disk, root / "home" / disk.relative_to(home.path))
    # The tools have the guest's Python. Compiling under emulation would take minutes.
    guests = [*tools.tree.inside(writable=[root], environment={"PYTHONPATH": str(python)}), "python3"]
    subprocess.run([*guests, "-m", "compileall", "-qf", "--invalidation-mode=unchecked-hash", python], check=True)
    # A missing library shows here in a second, and in the guest only after minutes.
    imports = "import stockade.api.run, stockade.warden.operations.run, stockade.warden.operations.cell"
    subprocess.run([*guests, "-Bc", imports], check=True)
