"""The image store: read-only disks named by their hash, and one small record for each name and alias.

Only the warden writes here, and every change is one rename, so a reader needs no lock and a crash tears nothing.
"""

import hashlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from stockade.errors import InputError
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.cell.image import DIGEST, ImageConfig, alias_pattern, canonical, read_config, repository
from stockade.spec.document import Frozen, Model
from stockade.spec.home import Home
from stockade.spec.records import read_each, read_record


class Denied(Frozen):
    """What a build asked for and did not get, though it went on to succeed."""

    names: tuple[str, ...]
    evidence: str  # the build's run
    rules_digest: str  # under other rules, the same Dockerfile may build another image


class Record(Frozen):
    version: Literal[1] = 1
    name: str
    disk_sha256: str
    docker_config: dict[str, Any]  # kept whole, since a build inherits more of it than a cell reads
    origin: str  # as the client told it
    substitutions: dict[str, str] = Field(default_factory=dict)  # aliases that its build applied
    denied: Denied | None = None
    created: float = Field(default_factory=time.time)

    @property
    def digest(self) -> str:
        content = json.dumps([self.disk_sha256, self.docker_config], sort_keys=True)
        return "sha256:" + hashlib.sha256(content.encode()).hexdigest()


class _Alias(Frozen):
    version: Literal[1] = 1
    pattern: str
    target: str


@dataclass(frozen=True)
class Image:
    reference: str  # its name in the store, after any alias
    digest: str  # covers the disk and the settings
    disk: Path
    config: ImageConfig
    substitutions: dict[str, str]  # what was asked for, by `image:` or FROM, and what an alias put in its place
    record: Record

    def describe(self) -> dict[str, Any]:
        return {
            "reference": self.reference,
            "digest": self.digest,
            "substitutions": self.substitutions,
            "origin": self.record.origin,
            "created": self.record.created,
            "size_bytes": self.disk.stat().st_size,
        }


class Store:
    def __init__(self, home: Home) -> None:
        self._disks = home.images / "disks"
        self._names = home.images / "names"
        self._aliases = home.images / "aliases"

    def resolve(self, reference: str) -> Image:
        if image := self.find(reference):
            return image
        name = self.substitute(reference)
        if name == canonical(DEFAULT_IMAGE):
            raise InputError("The default image has not been made.", "Run `stockade setup`.")
        what = name if name == canonical(reference) else f"{name}, for which {reference} is an alias,"
        raise InputError(
            f"The image {what} is not in the store.",
            f"Run `stockade image pull {name}`, or put another in its place with `stockade image alias`.",
        )

    def find(self, reference: str) -> Image | None:
        asked, name = canonical(reference), self.substitute(reference)
        record = self._record(name)
        return self._image(record, {} if name == asked else {asked: name}) if record else None

    def substitute(self, reference: str) -> str:
        """The name that a reference stands for. An alias beats a stored image, and never leads to another alias."""
        name = canonical(reference)
        for pattern in (name, f"{repository(name)}:*"):
            if alias := read_record(_file(self._aliases, pattern), _Alias):
                return alias.target
        return name

    def images(self) -> list[Image]:
        return [self._image(record, {}) for record in sorted(self._records(), key=lambda record: record.name)]

    def aliases(self) -> dict[str, str]:
        found, _ = _read_all(self._aliases, _Alias)
        return dict(sorted((alias.pattern, alias.target) for alias in found))

    def unreadable(self) -> list[str]:
        """What is wrong with each record that `images` and `aliases` leave out."""
        return [*_read_all(self._names, Record)[1], *_read_all(self._aliases, _Alias)[1]]

    def add(self, record: Record, disk: Path | None = None) -> Image:
        """Take over `disk`, which lies on the store's file system. Without one, name a disk that is here."""
        image = self._image(record, {})
        replaced = _file(self._names, record.name).exists()
        if disk and not image.disk.exists():
            self._disks.mkdir(parents=True, exist_ok=True)
            disk.rename(image.disk)
        _write(_file(self._names, record.name), record)
        if replaced:
            self._drop_unnamed_disks()
        return image

    def alias(self, pattern: str, target: str) -> dict[str, str]:
        alias = _Alias(pattern=alias_pattern(pattern), target=canonical(target))
        if alias.pattern == alias.target:
            raise InputError(f"{pattern} cannot be an alias for itself.", "Name another image as the target.")
        if (final := self.substitute(target)) != alias.target:
            raise InputError(f"{target} is itself an alias.", f"Name its target, {final}.")
        _write(_file(self._aliases, alias.pattern), alias)
        return {alias.pattern: alias.target}

    def remove(self, reference: str) -> Literal["alias", "image"]:
        """Remove the alias of this name, or else the image. A cell that has the disk open keeps it."""
        name = alias_pattern(reference)
        if (path := _file(self._aliases, name)).exists():
            path.unlink()
            return "alias"
        names = [record.name for record in self._records() if name in (record.name, record.digest)]
        if not names and _file(self._names, name).exists():  # its record cannot be read
            names = [name]
        if not names:
            raise InputError(f"No image or alias is called {name}.", "See `stockade image list`.")
        for each in names:
            _file(self._names, each).unlink()
        self._drop_unnamed_disks()
        return "image"

    def _record(self, name: str) -> Record | None:
        if DIGEST.fullmatch(name):
            return next((record for record in self._records() if record.digest == name), None)
        return read_record(_file(self._names, name), Record)

    def _records(self) -> list[Record]:
        return _read_all(self._names, Record)[0]

    def _image(self, record: Record, substitutions: dict[str, str]) -> Image:
        return Image(
            reference=record.name,
            digest=record.digest,
            disk=self._disks / f"{record.disk_sha256}.erofs",
            config=read_config(record.docker_config, record.name),
            substitutions=record.substitutions | substitutions,
            record=record,
        )

    def _drop_unnamed_disks(self) -> None:
        records, unreadable = _read_all(self._names, Record)
        if unreadable:  # any disk may be theirs
            return
        named = {record.disk_sha256 for record in records}
        for disk in self._disks.glob("*.erofs"):
            if disk.stem not in named:
                disk.unlink()


def _file(folder: Path, name: str) -> Path:
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()}.json"


def _read_all(folder: Path, model: type[Model]) -> tuple[list[Model], list[str]]:
    records, problems = read_each(folder.glob("*.json"), lambda path: read_record(path, model))
    return list(records.values()), problems


def _write(path: Path, value: Frozen) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(value.model_dump_json())
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
