"""The guest's files, each named by its digest, and the records that say which is what."""

import hashlib
import os
from pathlib import Path
from typing import Literal

from stockade.errors import HostError
from stockade.spec.document import Frozen, Model
from stockade.spec.home import Home
from stockade.spec.policy.microvm import STOCK_KERNEL
from stockade.spec.records import read_record

BUILD_FIX = "Run `sudo stockade setup`."


class Root(Frozen):
    version: Literal[1] = 1
    recipe: str  # a digest of all that went in, so that an unchanged guest is not built again
    disk: str
    busybox: str
    extra_packages: tuple[str, ...]
    packages: dict[str, str]

    @property
    def blobs(self) -> set[str]:
        return {self.disk, self.busybox}


class Kernel(Frozen):
    version: Literal[1] = 1
    origin: str  # the package and its version, or the digest of the file given
    image: str
    uncompressed: str
    modules_disk: str
    boot_modules: dict[str, tuple[str, ...]]  # by group, in loading order

    @property
    def blobs(self) -> set[str]:
        return {self.image, self.uncompressed, self.modules_disk}.union(*self.boot_modules.values())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class GuestStore:
    def __init__(self, home: Home) -> None:
        self.home, self.path = home, home.path / "guest"

    def blob(self, digest: str) -> Path:
        return self.path / "blobs" / digest

    def add(self, file: Path) -> str:
        """Move a finished file in. Hypervisors read it under uids of their own, through a bind mount."""
        digest = file_digest(file)
        self.path.mkdir(mode=0o700, exist_ok=True)
        self.blob(digest).parent.mkdir(exist_ok=True)
        file.chmod(0o444)
        file.replace(self.blob(digest))
        return digest

    def save(self, name: str, record: Frozen) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        draft = self.path / f"{name}.draft"
        with draft.open("w") as file:
            file.write(record.model_dump_json(indent=1))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / f"{name}.json")

    def load(self, name: str, model: type[Model]) -> Model | None:
        """None if it is missing. HostError if it cannot be read."""
        return read_record(self.path / f"{name}.json", model)

    def root(self) -> Root:
        root = self.load("root", Root)
        if root is None or not self.holds(root):
            raise HostError("The microVM's guest has not been built.", BUILD_FIX)
        return root

    def kernel(self, name: str) -> Kernel:
        kernel = self.load(f"kernel-{name}", Kernel)
        if kernel is not None and self.holds(kernel):
            return kernel
        if name == STOCK_KERNEL:
            raise HostError("The microVM's kernel is missing.", BUILD_FIX)
        raise HostError(
            f"No guest kernel is named `{name}`; this host has: {', '.join(self.kernels()) or 'none'}.",
            f"Run `sudo stockade guest add-kernel {name} FILE`, or change `microvm.kernel` in the policy.",
        )

    def kernels(self) -> dict[str, Kernel]:
        found = {path.stem: self.load(path.stem, Kernel) for path in sorted(self.path.glob("kernel-*.json"))}
        return {stem.removeprefix("kernel-"): kernel for stem, kernel in found.items() if kernel}

    def records(self) -> list[Root | Kernel]:
        """All of them, or HostError."""
        return [record for record in (self.load("root", Root), *self.kernels().values()) if record]

    def holds(self, record: Root | Kernel) -> bool:
        return all(self.blob(digest).exists() for digest in record.blobs)

    def intact(self, record: Root | Kernel) -> bool:
        return self.holds(record) and all(file_digest(self.blob(digest)) == digest for digest in record.blobs)

    def prune(self) -> None:
        """Drop what no record names. A running hypervisor keeps its files, having them open."""
        wanted = {digest for record in self.records() for digest in record.blobs}
        for path in self.path.glob("blobs/*"):
            if path.name not in wanted:
                path.unlink()
