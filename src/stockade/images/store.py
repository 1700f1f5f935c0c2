"""The image store: read-only layers named by their hash, and one small record for each name and alias.

Names and aliases belong to a user. Root's, which include all that 0.1.0 stored, are there for everyone to read.
Only the warden writes here, and every change is one rename, so a reader needs no lock and a crash tears nothing.
"""

import contextlib
import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from stockade.errors import InputError
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.cell.image import DIGEST, ImageConfig, alias_pattern, canonical, read_config, repository
from stockade.spec.cell.manifests import MAX_LAYERS
from stockade.spec.document import Frozen, Model
from stockade.spec.home import Home
from stockade.spec.records import read_each, read_record

BUILDS = "stockade/build"

_held: Counter[str] = Counter()  # the digests of images, and the hashes of disks, that cells and jobs are using
_spared: set[str] = set()  # disks that lost their last name while they were held


class Layer(Frozen):
    diff_id: str | None  # the digest of its plain tar, as the warden found it; 0.1.0 kept none
    disk_sha256: str = Field(pattern="^[0-9a-f]{64}$")

    @property
    def file_name(self) -> str:
        return f"{self.disk_sha256}.erofs"


class Denied(Frozen):
    """What a build asked for and did not get, though it went on to succeed."""

    names: tuple[str, ...]
    evidence: str  # the build's run
    rules_digest: str  # under other rules, the same Dockerfile may build another image
    cure: str = "Allow them under `build.egress.allow`, or stock them in `build.mirror`."  # 0.1.0 stored none


class Record(Frozen):
    version: Literal[1, 2] = 2
    name: str
    layers: tuple[Layer, ...] = Field(max_length=MAX_LAYERS)  # bottom first
    docker_config: dict[str, Any]  # kept whole, since a build inherits more of it than a cell reads
    origin: str  # as the client told it
    copy_of: str | None = None  # its name on the host that it was copied from
    substitutions: dict[str, str] = Field(default_factory=dict)  # those that its build applied
    denied: Denied | None = None
    verified: tuple[str, ...] = ()  # the digests of the manifests that the warden checked this content against
    created: float = Field(default_factory=time.time)

    @model_validator(mode="before")
    @classmethod
    def _from_one_disk(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and stored.get("version", 1) == 1 and "disk_sha256" in stored:
            layer = {"diff_id": None, "disk_sha256": (stored := dict(stored)).pop("disk_sha256")}
            return stored | {"version": 2, "layers": [layer]}
        return stored

    @property
    def digest(self) -> str:
        disks = [layer.disk_sha256 for layer in self.layers]
        content = json.dumps([disks[0] if len(disks) == 1 else disks, self.docker_config], sort_keys=True)
        return "sha256:" + hashlib.sha256(content.encode()).hexdigest()


class _Alias(Frozen):
    version: Literal[1] = 1
    pattern: str
    target: str


@dataclass(frozen=True)
class Image:
    reference: str  # its name in the store, after any alias
    digest: str  # covers the disks and the settings
    disks: tuple[Path, ...]  # bottom first, each once
    config: ImageConfig
    substitutions: dict[str, str]  # what was asked for, by `image:` or FROM, and what was put in its place
    record: Record
    owner: int

    def describe(self) -> dict[str, Any]:
        return {
            "reference": self.reference,
            "digest": self.digest,
            "substitutions": self.substitutions,
            "origin": self.record.origin,
            "created": self.record.created,
            "size_bytes": size_of(self.disks),
        }


def size_of(disks: Iterable[Path]) -> int:
    return sum(disk.stat().st_size for disk in disks if disk.exists())


def build_name(inputs: object, bases: Sequence[Image]) -> str:
    """The name for a build of these inputs, which are any JSON value. No request can store an image under it."""
    made_of = [(base.digest, base.substitutions) for base in bases]
    return f"{BUILDS}:{hashlib.sha256(json.dumps([inputs, made_of], sort_keys=True).encode()).hexdigest()[:40]}"


def chosen_name(name: str) -> str:
    """The canonical form of a name or an alias's pattern that a user may give to content of their choice."""
    if DIGEST.fullmatch(name):
        raise InputError(f"{name} is a digest, which only an image's content can give it.", "Choose a name.")
    if repository(name := canonical(name)) == BUILDS:
        raise InputError(f"{name} is a build's name, which only its inputs can give it.", "Choose another name.")
    return name


class Store:
    """The store as one user sees it."""

    def __init__(self, home: Home, owner: int = 0) -> None:
        self.home, self.owner = home, owner
        self._disks = home.images / "disks"
        self._visible = tuple(dict.fromkeys((owner, 0)))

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
        for owner in self._visible:
            if record := self._record(owner, name):
                image = self._image(owner, record, {} if name == asked else {asked: name})
                if lost := next((disk for disk in image.disks if not disk.exists()), None):
                    raise InputError(f"The image {name} has lost its layer {lost}.", "Remove it, and stock it again.")
                self._count_as_used(image)  # a cell is about to follow, and a prune must not come between
                return image
        return None

    def substitute(self, reference: str) -> str:
        """The name that a reference stands for.

        An alias beats its owner's image, and never leads to another alias. What a user stored beats root's alias.
        """
        name = canonical(reference)
        if DIGEST.fullmatch(name) or repository(name) == BUILDS:
            return name
        for owner in self._visible:
            for pattern in (name, f"{repository(name)}:*"):
                if alias := read_record(_file(self._aliases(owner), pattern), _Alias):
                    return alias.target
            if _file(self._names(owner), name).exists():
                break
        return name

    def images(self) -> list[Image]:
        found = {record.name: (owner, record) for owner in self._visible[::-1] for record in self._records(owner)}
        return [self._image(*found[name], {}) for name in sorted(found)]

    def aliases(self) -> dict[str, str]:
        found = [alias for owner in self._visible[::-1] for alias in _read_all(self._aliases(owner), _Alias)[0]]
        return dict(sorted({alias.pattern: alias.target for alias in found}.items()))

    def unreadable(self) -> list[str]:
        """What is wrong with each record that `images` and `aliases` leave out."""
        names = [problem for owner in self._visible for problem in _read_all(self._names(owner), Record)[1]]
        return names + [problem for owner in self._visible for problem in _read_all(self._aliases(owner), _Alias)[1]]

    def layers(self) -> dict[str, Layer]:
        """By diff id, the layers that this user may have without sending them: those of the images that they see."""
        records = [record for owner in self._visible[::-1] for record in self._records(owner)]
        found = {layer.diff_id: layer for record in records for layer in record.layers if layer.diff_id}
        return {diff_id: layer for diff_id, layer in found.items() if self.disk(layer).exists()}

    def disk(self, layer: Layer) -> Path:
        return self._disks / layer.file_name

    def add(self, record: Record, disks: Iterable[Path] = ()) -> Image:
        """Take over `disks`, which lie on the store's file system under their layers' file names."""
        image, path = self._image(self.owner, record, {}), _file(self._names(self.owner), record.name)
        self._disks.mkdir(parents=True, exist_ok=True)
        for disk in disks:
            if not (self._disks / disk.name).exists():
                disk.rename(self._disks / disk.name)
        _sync(self._disks)  # so that no power cut leaves a name without its disks
        replaced = path.exists()
        _write(path, record)
        if replaced:
            self.sweep()
        return image

    def alias(self, pattern: str, target: str) -> dict[str, str]:
        alias = _Alias(pattern=alias_pattern(pattern), target=canonical(target))
        chosen_name(alias.pattern.removesuffix(":*"))
        if alias.pattern == alias.target:
            raise InputError(f"{pattern} cannot be an alias for itself.", "Name another image as the target.")
        if (final := self.substitute(target)) != alias.target:
            raise InputError(f"{target} is itself an alias.", f"Name its target, {final}.")
        _write(_file(self._aliases(self.owner), alias.pattern), alias)
        return {alias.pattern: alias.target}

    def remove(self, reference: str) -> Literal["alias", "image"]:
        """Remove this user's alias of this name, or else their image."""
        name = alias_pattern(reference)
        if (path := _file(self._aliases(self.owner), name)).exists():
            path.unlink()
            return "alias"
        names = [name]
        if DIGEST.fullmatch(name):
            names = [record.name for record in self._records(self.owner) if record.digest == name]
        if not (names and _file(self._names(self.owner), names[0]).exists()):
            if self.owner and (_file(self._aliases(0), name).exists() or self._record(0, name)):
                raise InputError(f"{name} belongs to root.", "Run the command with sudo.")
            raise InputError(f"No image or alias is called {name}.", "See `stockade image list`.")
        self.forget(names)
        self.sweep()
        return "image"

    def forget(self, names: Iterable[str]) -> None:
        """Remove names, and leave their disks for `sweep`."""
        for name in names:
            _file(self._names(self.owner), name).unlink()

    @contextlib.contextmanager
    def holding(self, images: Iterable[Image] = (), layers: Iterable[Layer] = ()) -> Iterator[None]:
        """Keep these disks, even if their names go, and count the images as used now."""
        keys = Counter(layer.disk_sha256 for layer in layers)
        for image in images:
            keys.update([image.digest, *(layer.disk_sha256 for layer in image.record.layers)])
            self._count_as_used(image)
        _held.update(keys)
        try:
            yield
        finally:
            _held.subtract(keys)
            for key in [key for key in keys if not _held[key]]:
                del _held[key]
            if freed := {key for key in _spared & keys.keys() if key not in _held}:
                _spared.difference_update(freed)
                self.sweep()

    def is_in_use(self, image: Image) -> bool:
        return image.digest in _held

    def last_used(self, image: Image) -> float:
        return _file(self._names(image.owner), image.reference).stat().st_mtime

    def owners(self) -> list[int]:
        return [0, *sorted(int(path.name) for path in self.home.images.glob("users/*") if path.name.isdecimal())]

    def sweep(self) -> int:
        """Remove the disks that nobody names or holds, and return their size."""
        named, freed = set(), 0
        for owner in self.owners():
            records, unreadable = _read_all(self._names(owner), Record)
            if unreadable:  # any disk may be theirs
                return 0
            named |= {layer.disk_sha256 for record in records for layer in record.layers}
        for disk in self._disks.glob("*.erofs"):
            if disk.stem not in named and disk.stem in _held:
                _spared.add(disk.stem)
            elif disk.stem not in named:
                freed += disk.stat().st_size
                disk.unlink()
        return freed + self.drop_packs() if freed else 0

    def drop_packs(self) -> int:
        """Remove the copies of layers that microVMs were given, which are made again when needed."""
        sizes = {pack: pack.stat().st_size for pack in self.home.images.glob("packs/*")}
        for pack in sizes:
            pack.unlink()
        return sum(sizes.values())

    def _count_as_used(self, image: Image) -> None:
        with contextlib.suppress(OSError):
            os.utime(_file(self._names(image.owner), image.reference))

    def _folder(self, owner: int) -> Path:
        return self.home.images / "users" / str(owner) if owner else self.home.images

    def _names(self, owner: int) -> Path:
        return self._folder(owner) / "names"

    def _aliases(self, owner: int) -> Path:
        return self._folder(owner) / "aliases"

    def _record(self, owner: int, name: str) -> Record | None:
        if DIGEST.fullmatch(name):
            return next((record for record in self._records(owner) if record.digest == name), None)
        return read_record(_file(self._names(owner), name), Record)

    def _records(self, owner: int) -> list[Record]:
        return _read_all(self._names(owner), Record)[0]

    def _image(self, owner: int, record: Record, substitutions: dict[str, str]) -> Image:
        digest, pinned = record.digest, record.name.partition("@")[2]
        if pinned and pinned not in (digest, *record.verified):
            substitutions = substitutions | {record.name: digest}
        # overlayfs takes no layer twice, and the upper of the two hides all of the lower.
        top_first = dict.fromkeys(self.disk(layer) for layer in reversed(record.layers))
        return Image(
            reference=record.name,
            digest=digest,
            disks=tuple(reversed(top_first)),
            config=read_config(record.docker_config, record.name),
            substitutions=record.substitutions | substitutions,
            record=record,
            owner=owner,
        )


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


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
