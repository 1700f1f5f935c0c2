"""A mirror's manifest: every file that it holds, pinned and hashed."""

import re
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, StringConstraints, model_validator

from stockade.spec.document import Frozen

MAX_PACKAGES = 5000
MAX_BYTES = 64 << 30

# These become file names, addresses and lines of an index, so none may hold a character with a meaning there.
_Word = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+~!:-]{0,199}$")]
_Line = Annotated[str, StringConstraints(pattern=r"^[ -~]{1,20000}$")]
PythonVersion = Annotated[str, StringConstraints(pattern=r"^3\.[0-9]{1,2}$")]
ControlField = Literal[
    "Architecture", "Breaks", "Conflicts", "Depends", "Essential", "Installed-Size", "Multi-Arch", "Pre-Depends",
    "Priority", "Provides", "Recommends", "Replaces", "Section", "Source", "Suggests",
]  # fmt: skip
_ENDINGS = {"wheel": (".whl",), "source": (".tar.gz", ".zip"), "debian": (".deb",)}


class Package(Frozen):
    kind: Literal["wheel", "source", "debian"]
    name: _Word
    version: _Word
    file: _Word
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
    size_bytes: int = Field(gt=0, le=MAX_BYTES)
    local: bool = False  # the operator gave the file; no index did
    python_versions: tuple[PythonVersion, ...] = ()  # for which pip chose it
    control: dict[ControlField, _Line] = Field(default_factory=dict)  # what apt needs to know of it

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.file.endswith(_ENDINGS[self.kind]):
            raise ValueError(f"{self.file} is not a {self.kind} package's name")
        if self.kind != "debian" and not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", self.name):
            raise ValueError(f"{self.name} is not a normalised project name")
        return self


class Manifest(Frozen):
    version: Literal[1] = 1
    stocked: AwareDatetime
    scanners: tuple[str, ...] = ()  # the commands that passed it
    packages: tuple[Package, ...] = Field(min_length=1, max_length=MAX_PACKAGES)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({package.file for package in self.packages}) < len(self.packages):
            raise ValueError("a file is listed twice")
        if sum(package.size_bytes for package in self.packages) > MAX_BYTES:
            raise ValueError("a mirror holds at most 64 GiB")
        return self
