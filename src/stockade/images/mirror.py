"""A mirror on disk: two trees of static files, one of which lacks the packages that run code to install."""

import asyncio
import datetime
import email.utils
import hashlib
import os
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from stockade.errors import HostError, InputError
from stockade.spec.mirror_manifest import Manifest, Package
from stockade.spec.records import read_record

_MANIFEST = "manifest.json"


async def receive(folder: Path, manifest: Manifest, body: AsyncIterator[bytes]) -> None:
    """Fill `folder` from the manifest's files, sent end to end. They are hashed and never opened as packages."""
    pending = b""
    for package in manifest.packages:
        path = folder / "all" / _place(package)
        path.parent.mkdir(parents=True, exist_ok=True)
        digest, left = hashlib.sha256(), package.size_bytes
        with path.open("xb") as file:
            while left and (pending := pending or await anext(body, b"")):
                piece, pending = pending[:left], pending[left:]
                digest.update(piece)
                left -= file.write(piece)
        if digest.hexdigest() != package.sha256:
            raise InputError(f"{package.file} does not match its hash in the manifest.", "Stock the mirror again.")
    await asyncio.to_thread(_publish, folder, manifest)


def read_manifest(folder: Path) -> Manifest:
    if manifest := read_record(folder / _MANIFEST, Manifest):
        return manifest
    raise HostError(f"{folder / _MANIFEST} is missing.", f"Stock the mirror `{folder.name}` again, or remove it.")


def damage(folder: Path) -> list[str]:
    """Every way in which the served files differ from what the manifest says."""
    manifest, problems = read_manifest(folder), []
    for tree, packages in _trees(manifest).items():
        wanted = {_place(package): package.sha256 for package in packages}
        indexes = _indexes(packages, manifest.stocked)
        wanted |= {name: hashlib.sha256(text).hexdigest() for name, text in indexes.items()}
        found = {str(path.relative_to(folder / tree)) for path in (folder / tree).rglob("*") if not path.is_dir()}
        problems += [f"{tree}/{name} is missing" for name in sorted(wanted.keys() - found)]
        problems += [f"{tree}/{name} is not in the manifest" for name in sorted(found - wanted.keys())]
        for name in sorted(found & wanted.keys()):
            with (folder / tree / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != wanted[name]:
                    problems.append(f"{tree}/{name} has changed")
    return problems


def _publish(folder: Path, manifest: Manifest) -> None:
    for tree, packages in _trees(manifest).items():
        for name, text in _indexes(packages, manifest.stocked).items():
            (folder / tree / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / tree / name).write_bytes(text)
        for package in packages if tree != "all" else ():
            (folder / tree / _place(package)).parent.mkdir(exist_ok=True)
            os.link(folder / "all" / _place(package), folder / tree / _place(package))
    (folder / _MANIFEST).write_text(manifest.model_dump_json(indent=1))
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o444)


def _trees(manifest: Manifest) -> dict[str, list[Package]]:
    return {"all": list(manifest.packages), "wheels": [each for each in manifest.packages if each.kind != "source"]}


def _place(package: Package) -> str:
    return f"debian/pool/{package.file}" if package.kind == "debian" else f"files/{package.file}"


def _indexes(packages: Iterable[Package], stocked: datetime.datetime) -> dict[str, bytes]:
    projects: dict[str, list[str]] = {}
    stanzas = []
    for package in packages:
        if package.kind == "debian":
            fields = {"Package": package.name, "Version": package.version}
            fields.update(package.control.items())
            fields |= {"Filename": f"pool/{package.file}", "Size": str(package.size_bytes), "SHA256": package.sha256}
            stanzas.append("".join(f"{key}: {value}\n" for key, value in fields.items()) + "Description: stocked\n\n")
        else:
            link = f'<a href="../../{_place(package)}#sha256={package.sha256}">{package.file}</a>'
            projects.setdefault(package.name, []).append(link)
    pages = {f"simple/{name}/index.html": links for name, links in projects.items()}
    pages["simple/index.html"] = [f'<a href="{name}/">{name}</a>' for name in projects]
    listing = "".join(stanzas).encode()
    release = f"Origin: Stockade\nDate: {email.utils.format_datetime(stocked.astimezone(datetime.UTC))}\nSHA256:\n"
    release += f" {hashlib.sha256(listing).hexdigest()} {len(listing)} Packages\n"
    indexes = {name: "\n".join(["<!DOCTYPE html>", *links, ""]).encode() for name, links in pages.items()}
    return indexes | {"debian/Packages": listing, "debian/Release": release.encode()}
