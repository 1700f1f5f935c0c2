"""Finds the image in an OCI, Docker or skopeo archive, and checks each document against the digest that leads to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import RootModel

from stockade.errors import InputError
from stockade.spec.cell.manifests import MAX_DOCUMENT_BYTES, Configuration, Manifest, digest_of_bytes, read_document
from stockade.spec.document import Frozen, Model
from stockade.tools.tree import ARCHITECTURE

Extent = tuple[int, int]  # an offset and a size

_MAX_INDEXES = 4
_FIX = "Save the image again."


class _SavedImage(Frozen, extra="ignore"):
    Config: str
    Layers: tuple[str, ...] | None = None


class _Saved(RootModel[list[_SavedImage]]):
    """The manifest.json of `docker save`."""


@dataclass(frozen=True)
class Described:
    docker_config: dict[str, Any]
    layers: list[tuple[str, Extent | None]]  # each diff id, and where its blob lies, if the archive has it
    manifests: tuple[str, ...]  # the digests of the indexes and the manifest that lead to those diff ids


class Archive:
    def __init__(self, path: Path, files: Mapping[str, Extent], origin: str) -> None:
        self._path, self._files, self._origin = path, files, origin

    def image(self) -> Described | None:
        """None if the archive is a root file system."""
        if {"oci-layout", "index.json"} <= self._files.keys():
            return self._follow(self._document(Manifest, "index.json"), "blobs/sha256/", [])
        if {"manifest.json", "version"} <= self._files.keys():
            digest = digest_of_bytes(self._read("manifest.json"))
            return self._follow(self._document(Manifest, "manifest.json"), "", [digest])
        if "manifest.json" in self._files and b'"Layers"' in self._read("manifest.json"):
            if len(saved := self._document(_Saved, "manifest.json").root) != 1:
                raise InputError(f"{self._origin} holds {len(saved)} images.", "Save one to an archive of its own.")
            return self._describe(self._document(Configuration, saved[0].Config), saved[0].Layers or (), [])
        return None

    def _follow(self, manifest: Manifest, folder: str, digests: list[str]) -> Described:
        while manifest.config is None and manifest.manifests is not None and len(digests) < _MAX_INDEXES:
            digests.append(digest := manifest.choose(ARCHITECTURE, self._origin))
            manifest = self._document(Manifest, folder + digest[7:], digest)
        if manifest.config is None:
            raise InputError(f"{self._origin}: its manifest names no configuration.", _FIX)
        configuration = self._document(Configuration, folder + manifest.config.digest[7:], manifest.config.digest)
        return self._describe(configuration, [folder + layer.digest[7:] for layer in manifest.layers or ()], digests)

    def _describe(self, configuration: Configuration, blobs: Sequence[str], digests: list[str]) -> Described:
        diff_ids = configuration.diff_ids(ARCHITECTURE, self._origin)
        if len(diff_ids) != len(blobs):
            raise InputError(f"{self._origin}: its manifest and its configuration count different layers.", _FIX)
        layers = list(zip(diff_ids, map(self._files.get, blobs), strict=True))
        return Described(configuration.config or {}, layers, tuple(digests))

    def _document(self, model: type[Model], name: str, digest: str | None = None) -> Model:
        content = self._read(name)
        if digest and digest_of_bytes(content) != digest:
            raise InputError(f"{self._origin}: {name} does not match its digest, or is over 4 MiB.", _FIX)
        return read_document(model, content, f"{self._origin}: {name:.100}")

    def _read(self, name: str) -> bytes:
        if name not in self._files:
            raise InputError(f"{self._origin} lacks {name!r:.100}.", _FIX)
        offset, size = self._files[name]
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(min(size, MAX_DOCUMENT_BYTES))
