"""Copying an image from one host to another, by way of the client. Layers travel as tars, so no host mounts a disk that
another made."""

import struct
from typing import Annotated, Any

from pydantic import Field

from stockade.spec.cell.manifests import MAX_LAYERS
from stockade.spec.policy.build import BuildBudgets
from stockade.wire.images import OfImage, StoredImage
from stockade.wire.message import Done, LeaseRequest, Reply

Disk = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # the SHA-256 of a stored layer
PIECE = struct.Struct("!I")


class Original(Reply):
    reference: str = Field(max_length=512)
    disks: list[Disk] = Field(max_length=MAX_LAYERS)  # bottom first
    docker_config: dict[str, Any]
    substitutions: dict[str, str]


class DescribeOriginal(OfImage[Original]):
    pass


class ExportLayer(OfImage[Done]):
    """The output is the layer as a tar."""

    disk: Disk


class Wanted(Reply):
    disks: list[Disk] = Field(max_length=MAX_LAYERS)


class ImportCopy(LeaseRequest[Wanted, StoredImage]):
    """The body is the tar of each layer that is wanted, in pieces. `PIECE` gives a length, and 0 ends a tar."""

    original: Original
    origin: str = Field(max_length=4096)
    budgets: BuildBudgets
