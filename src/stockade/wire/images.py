"""Operations on the image store. Archives travel as the request's body."""

from pydantic import Field

from stockade.spec.cell.cell import GuestPath
from stockade.spec.cell.image import ImageConfig
from stockade.spec.cell.manifests import MAX_LAYERS, Digest
from stockade.spec.policy.build import BuildBudgets
from stockade.spec.quantities import Duration, Size
from stockade.wire.message import Answer, Reply, Request, Seconds

MAX_FOLDERS = 32


class StoredImage(Reply):
    reference: str
    digest: str
    substitutions: dict[str, str]
    origin: str
    created: float
    size_bytes: int


class DeniedDownloads(Reply):
    names: tuple[str, ...]
    evidence: str
    rules_digest: str
    cure: str


class ImageDetails(StoredImage):
    config: ImageConfig
    has_triggers: bool  # ONBUILD
    denied: DeniedDownloads | None


class OfImage(Request[Answer]):
    reference: str


class Found(Reply):
    name: str  # after any alias
    image: ImageDetails | None


class FindImage(OfImage[Found]):
    pass


class ResolveImage(OfImage[ImageDetails]):
    """As `FindImage`, but a missing one is an error that names the fix."""


class ImportImage(Request[StoredImage]):
    name: str
    origin: str = Field(max_length=4096)
    is_tree: bool = False
    command: tuple[str, ...] = ()  # for a tree, which has no settings of its own
    budgets: BuildBudgets


class MissingLayers(Reply):
    diff_ids: list[str]


class FindMissingLayers(Request[MissingLayers]):
    """Which layers an import must hold. Another user's count as missing, so that a digest alone gains nothing."""

    diff_ids: list[Digest] = Field(max_length=MAX_LAYERS)


class NameImage(Request[StoredImage]):
    name: str
    target: str


class Aliases(Reply):
    aliases: dict[str, str]


class AliasImage(Request[Aliases]):
    name: str
    target: str


class ListedImage(StoredImage):
    own_bytes: int  # in layers that no other listed image has
    shared_bytes: int
    last_used: Seconds
    owner: int


class StoredImages(Aliases):
    images: list[ListedImage]
    unreadable: list[str]


class ListImages(Request[StoredImages]):
    pass


class Removed(Reply):
    removed: str


class RemoveImage(OfImage[Removed]):
    pass


class PrunedImages(Reply):
    removed: list[str]
    freed_bytes: int
    kept_bytes: int


class PruneImages(Request[PrunedImages]):
    unused_for: Duration | None = None
    keep: Size | None = None
    dry_run: bool = False


class HeldFiles(Reply):
    names: list[str]
    runsc: str  # its version, on which the names' meaning depends


class LookForFiles(OfImage[HeldFiles]):
    """Which of these file names an image holds."""

    names: list[str] = Field(max_length=256)
    folders: tuple[GuestPath, ...] = Field(max_length=MAX_FOLDERS)  # besides those on the image's PATH
