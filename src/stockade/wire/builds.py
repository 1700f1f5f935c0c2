"""Building an image. The contexts travel as the request's body, and the steps' output comes back as its own."""

from pydantic import Field

from stockade.spec.document import Frozen
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.policy_files import PackageSources
from stockade.wire.images import ImageDetails
from stockade.wire.message import Reply, Request


class Recipe(Frozen):
    """All that decides what is built. The warden names the image by it."""

    dockerfile: str
    args: dict[str, str]
    target: str | None
    bases: dict[str, str] = Field(max_length=64)  # from the Dockerfile's name for each to a reference in the store
    folders: tuple[str, ...] = Field(max_length=64)  # the names of contexts; the body's folder `named-N` holds the Nth
    images: dict[str, str] = Field(max_length=64)  # the other named contexts, each one of the bases
    files: str  # the digest of the contexts, as the client tells it


class Built(Reply):
    image: ImageDetails | None
    missing: tuple[str, ...] = ()  # bases that the recipe must name too


class OfRecipe(Request[Built]):
    recipe: Recipe
    policy: Policy  # of which `build` counts, and what says whether cells run in a microVM
    cache_scope: str = Field(max_length=200)  # a user's builds share their steps if this is the same


class FindBuild(OfRecipe):
    """The stored build, unless it went without downloads that this policy might give it."""


class BuildImage(OfRecipe):
    origin: str = Field(max_length=4096)
    cache: bool = True
    package_sources: PackageSources | None = None
