"""Operations on the image store. Archives and build contexts travel as the request's body."""

from pydantic import Field

from stockade.spec.cell.cell import GuestPath
from stockade.spec.cell.image import ImageConfig
from stockade.spec.policy.build import BuildBudgets, BuildPolicy
from stockade.wire.message import Answer, Reply, Request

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


class FindBuild(OfImage[Found]):
    """The stored build, unless it went without downloads that these rules might give it."""

    build: BuildPolicy


class ResolveImage(OfImage[ImageDetails]):
    """As `FindImage`, but a missing one is an error that names the fix."""


class ImportImage(Request[StoredImage]):
    name: str
    origin: str = Field(max_length=4096)
    is_tree: bool = False
    command: tuple[str, ...] = ()  # for a tree, which has no settings of its own
    budgets: BuildBudgets


class BuildImage(Request[ImageDetails]):
    name: str
    origin: str = Field(max_length=4096)
    dockerfile: str
    args: dict[str, str]
    bases: list[tuple[str, str]] = Field(max_length=64)  # each as it was asked for, with its digest
    build: BuildPolicy


class NameImage(Request[StoredImage]):
    name: str
    target: str


class Aliases(Reply):
    aliases: dict[str, str]


class AliasImage(Request[Aliases]):
    name: str
    target: str


class StoredImages(Aliases):
    images: list[StoredImage]
    unreadable: list[str]


class ListImages(Request[StoredImages]):
    pass


class Removed(Reply):
    removed: str


class RemoveImage(OfImage[Removed]):
    pass


class HeldFiles(Reply):
    names: list[str]
    runsc: str  # its version, on which the names' meaning depends


class LookForFiles(OfImage[HeldFiles]):
    """Which of these file names an image holds."""

    names: list[str] = Field(max_length=256)
    folders: tuple[GuestPath, ...] = Field(max_length=MAX_FOLDERS)  # besides those on the image's PATH
