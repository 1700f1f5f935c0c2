"""Stocks a mirror: fetch, pin, hash, scan, and only then hand the bytes to the warden."""

import datetime
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio
from packaging.utils import parse_sdist_filename, parse_wheel_filename

from stockade.client.warden import ask
from stockade.errors import InputError, StockadeError
from stockade.inputs.images.default import PYTHONS, check_package_names, default_release
from stockade.inputs.images.tools import counted, progress, read_file, say, scratch_folder
from stockade.inputs.mirror.debian import describe_deb, fetch_debs
from stockade.inputs.mirror.python import checked_requirement, fetch_wheels
from stockade.spec.document import parse
from stockade.spec.files import open_regular, read_bytes
from stockade.spec.mirror_manifest import Manifest, Package
from stockade.spec.policy.mirror import Mirror
from stockade.wire.mirrors import MayStockMirror, StockMirror


class ScanError(StockadeError):
    """A scanner objected, so nothing was stocked."""


@dataclass(frozen=True)
class Order:
    python: Sequence[str] = ()
    python_versions: Sequence[str] = ()
    debian: Sequence[str] = ()
    apt_sources: Sequence[str] = ()
    files: Sequence[Path] = ()
    scanners: Sequence[str] = ()
    again: Manifest | None = None  # fetch exactly what this lists


async def stock_mirror(name: str, order: Order) -> Manifest:
    """Replace the mirror `name`. If anything fails, it stays as it was."""
    parse(Mirror, {"name": name}, "the mirror")
    scanners = [_scanner_words(command) for command in order.scanners]
    await ask(MayStockMirror(name=name))
    with scratch_folder() as folder:
        shelf = _Shelf(folder / "files")
        for path in order.files:
            await shelf.add(path, local=True)
        await _fetch(order, shelf, folder)
        packages = sorted(shelf.packages.values(), key=lambda package: (package.kind, package.file))
        if not packages:
            raise InputError("No packages were named.", "Give --python, --requirements, --debian, --file or --from.")
        if order.again:
            _check_same(packages, order.again)
        now = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
        manifest = parse(Manifest, {"stocked": now, "scanners": order.scanners, "packages": packages}, "the mirror")
        for words in scanners:
            await _scan(words, manifest, folder)

        async def contents() -> AsyncIterator[bytes]:
            for package in packages:
                async for chunk in read_file(folder / "files" / package.file):
                    yield chunk

        with progress(f"Storing {len(packages)} packages", sum(package.size_bytes for package in packages)) as show:
            await ask(StockMirror(name=name, manifest=manifest), body=counted(contents(), show))
    return manifest


def read_manifest(path: Path) -> Manifest:
    try:
        return parse(Manifest, json.loads(read_bytes(path, 8 << 20)), path)
    except (ValueError, RecursionError):
        fix = "Write one with `stockade mirror show NAME --json`."
        raise InputError(f"{path} is not a mirror's manifest, which is JSON of at most 8 MiB.", fix) from None


class _Shelf:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.packages: dict[str, Package] = {}

    async def add(self, path: Path, *, local: bool = False, python_version: str | None = None) -> None:
        try:
            with open_regular(path) as file:
                facts = {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "size_bytes": file.tell()}
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}.", "Give the path of a file that you can read.") from None
        named = await describe_deb(path.absolute()) if path.suffix == ".deb" else _describe_python(path)
        package = parse(Package, named | facts | {"local": local}, path.name)
        held = self.packages.setdefault(package.file, package)
        if held.sha256 != package.sha256:
            raise InputError(f"Two different files are both called {package.file}.", "Stock only one of them.")
        if held is package:
            shutil.copyfile(path, self.folder / package.file)
        if python_version:
            versions = (*held.python_versions, python_version)
            self.packages[package.file] = held.model_copy(update={"python_versions": versions})


def _describe_python(path: Path) -> dict[str, object]:
    is_wheel = path.suffix == ".whl"
    try:
        name, version = parse_wheel_filename(path.name)[:2] if is_wheel else parse_sdist_filename(path.name)
    except ValueError:
        raise InputError(
            f"{path} is not named as a wheel, a source distribution or a Debian package is.",
            "Keep the name that it was published under, such as NAME-VERSION.tar.gz.",
        ) from None
    return {"kind": "wheel" if is_wheel else "source", "name": name, "version": str(version), "file": path.name}


async def _fetch(order: Order, shelf: _Shelf, folder: Path) -> None:
    versions = dict.fromkeys(order.python_versions or [PYTHONS[await default_release()]])
    if wrong := [version for version in versions if not re.fullmatch(r"3\.[0-9]{1,2}", version)]:
        raise InputError(f"{wrong[0]!r} is not a Python version.", "Write it as 3.12.")
    wheels = {version: [checked_requirement(line, "--python") for line in order.python] for version in versions}
    debs = list(order.debian)
    check_package_names(debs)
    if order.again:
        for package in (package for package in order.again.packages if not package.local):
            debs += [f"{package.name}={package.version}"] if package.kind == "debian" else []
            for version in package.python_versions:
                pin = f"{package.name}=={package.version} --hash=sha256:{package.sha256}"
                wheels.setdefault(version, []).append(pin)
    own = [shelf.folder / each.file for each in shelf.packages.values() if each.kind == "debian" and not order.again]
    for version, requirements in wheels.items():
        if requirements:
            with progress(f"Fetching wheels for Python {version}"):
                fetched = await fetch_wheels(requirements, version, folder / version, dependencies=not order.again)
            for path in fetched:
                await shelf.add(path, python_version=version)
    if debs or own:
        with progress("Fetching Debian packages"):
            fetched = await fetch_debs(debs, own, order.apt_sources, folder / "apt", dependencies=not order.again)
        for path in fetched:
            await shelf.add(path)


def _check_same(packages: Sequence[Package], manifest: Manifest) -> None:
    fetched, listed = ({each.file: each.sha256 for each in side} for side in (packages, manifest.packages))
    if missing := sorted(listed.keys() - fetched.keys()):
        raise InputError(f"The manifest lists {missing[0]}, which no index gave.", "Give it with --file.")
    if other := sorted(file for file, digest in fetched.items() if listed.get(file) != digest):
        raise InputError(
            f"{other[0]} is not what the manifest lists: its name or its hash differs.",
            "Find out why before you trust it. To accept it, stock the mirror without --from.",
        )


def _scanner_words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"--scanner {command!r}: {error}.", "Quote it as you would in a shell.") from None
    if not words or not shutil.which(words[0]):
        raise InputError(f"--scanner {command!r}: no such program.", "Install it, or give its path.")
    return words


async def _scan(words: list[str], manifest: Manifest, folder: Path) -> None:
    hashes: dict[str, str] = {}
    for package in (package for package in manifest.packages if package.kind != "debian"):
        pin = f"{package.name}=={package.version}"
        hashes[pin] = f"{hashes.get(pin, pin)} --hash=sha256:{package.sha256}"
    places = {"requirements": folder / "requirements.txt", "manifest": folder / "manifest.json"}
    places["requirements"].write_text("".join(f"{line}\n" for line in hashes.values()))
    places["manifest"].write_text(manifest.model_dump_json(indent=1))
    places["folder"] = folder / "files"
    argv = [re.sub(r"\{(requirements|manifest|folder)\}", lambda found: str(places[found[1]]), word) for word in words]
    say(f"Scanning with {words[0]} ...")
    ended = await anyio.run_process(argv, stdin=subprocess.DEVNULL, stdout=sys.__stderr__, stderr=None, check=False)
    if ended.returncode:
        raise ScanError(
            f"{words[0]} exited with status {ended.returncode}, so nothing was stocked.",
            "Choose versions that it passes, or tell the scanner what to accept.",
        )
