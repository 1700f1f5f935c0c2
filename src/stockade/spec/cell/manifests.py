"""The JSON documents of OCI and Docker images, as far as Stockade reads them."""

import hashlib
import json
from typing import Annotated, Any

from pydantic import Field

from stockade.errors import InputError
from stockade.spec.cell.image import DIGEST
from stockade.spec.document import Frozen, Model, parse

MAX_LAYERS = 128  # more than Docker takes, and as many as fit in the options of one overlay mount
MAX_DOCUMENT_BYTES = 4 << 20
_OTHER_IMAGE = "Use an image for this host, or put one in its place with `stockade image alias`."

Digest = Annotated[str, Field(pattern=f"^{DIGEST.pattern}$")]


class Platform(Frozen, extra="ignore"):
    os: str | None = None
    architecture: str | None = None
    variant: str | None = None

    def name(self, architecture: str) -> str:
        return f"{self.os or 'linux'}/{self.architecture or architecture}"


class Descriptor(Frozen, extra="ignore"):
    digest: Digest
    size: int = 0
    platform: Platform = Platform()


class Manifest(Frozen, extra="ignore"):
    """An index, which has `manifests`, or one image's manifest, which has `config`."""

    manifests: tuple[Descriptor, ...] | None = None
    config: Descriptor | None = None
    layers: tuple[Descriptor, ...] | None = None

    def choose(self, architecture: str, origin: str) -> str:
        """The digest of this index's manifest for the host. The plainest variant runs on every such processor."""
        offered = self.manifests or ()
        fitting = [each for each in offered if each.platform.name(architecture) == f"linux/{architecture}"]
        if not fitting:
            names = ", ".join(sorted({each.platform.name(architecture) for each in offered})) or "no platform"
            raise InputError(f"{origin} is for {names:.200}, and this host is linux/{architecture}.", _OTHER_IMAGE)
        if len({each.digest for each in fitting if not each.platform.architecture}) > 1:
            raise InputError(f"{origin} holds more than one image.", "Save one image to an archive of its own.")
        return min(fitting, key=lambda each: each.platform.variant or "").digest


class _RootFiles(Frozen, extra="ignore"):
    diff_ids: tuple[Digest, ...] | None = None  # of each layer's tar, without compression


class Configuration(Platform, extra="ignore"):
    config: dict[str, Any] | None = None
    rootfs: _RootFiles = _RootFiles()

    def diff_ids(self, architecture: str, origin: str) -> tuple[str, ...]:
        """Once the image is known to suit this host."""
        if (made_for := self.name(architecture)) != f"linux/{architecture}":
            raise InputError(f"{origin} is for {made_for:.60}, and this host is linux/{architecture}.", _OTHER_IMAGE)
        found = self.rootfs.diff_ids or ()
        if len(found) > MAX_LAYERS:
            raise InputError(f"{origin} has {len(found)} layers, and the limit is {MAX_LAYERS}.", "Join some steps.")
        return found


def digest_of_bytes(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def read_document(model: type[Model], content: bytes, source: str) -> Model:
    try:
        return parse(model, json.loads(content), source)
    except (ValueError, RecursionError):
        raise InputError(f"{source} is not JSON of at most 4 MiB.", "Make the image again.") from None
