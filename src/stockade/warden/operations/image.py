"""Operations on the image store. Archives and build contexts arrive as the request's body."""

from stockade.cell.build_allocation import within_budgets
from stockade.errors import InputError
from stockade.images.store import Image, Record, Store
from stockade.images.unpack import unpack
from stockade.spec.cell.image import DIGEST, canonical
from stockade.spec.policy.build import BuildPolicy
from stockade.spec.policy.policy import Policy
from stockade.warden.build import could_do_better, run_build
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.images import (
    Aliases,
    AliasImage,
    BuildImage,
    DeniedDownloads,
    FindBuild,
    FindImage,
    Found,
    ImageDetails,
    ImportImage,
    ListImages,
    NameImage,
    Removed,
    RemoveImage,
    ResolveImage,
    StoredImage,
    StoredImages,
)


def _new_name(name: str) -> str:
    if DIGEST.fullmatch(name):
        raise InputError(f"{name} is a digest, which only an image's content can give it.", "Choose a name.")
    return canonical(name)


def _under_ceiling(warden: Warden, asked: BuildPolicy) -> BuildPolicy:
    return warden.limit(Policy(build=asked))[0].build


def _details(image: Image) -> ImageDetails:
    denied = DeniedDownloads(**image.record.denied.model_dump()) if image.record.denied else None
    has_triggers = bool(image.record.docker_config.get("OnBuild"))
    return ImageDetails(**image.describe(), config=image.config, has_triggers=has_triggers, denied=denied)


@FindImage.handler
async def find(warden: Warden, call: Call, asked: FindImage) -> Found:
    store = Store(warden.home)
    image = store.find(asked.reference)
    return Found(name=store.substitute(asked.reference), image=_details(image) if image else None)


@FindBuild.handler
async def cached(warden: Warden, call: Call, asked: FindBuild) -> Found:
    image = Store(warden.home).find(asked.reference)
    denied = image and image.record.denied
    if denied and could_do_better(denied, _under_ceiling(warden, asked.build), warden.home):
        image = None
    return Found(name=asked.reference, image=_details(image) if image else None)


@ResolveImage.handler
async def resolve(warden: Warden, call: Call, asked: ResolveImage) -> ImageDetails:
    return _details(Store(warden.home).resolve(asked.reference))


@ImportImage.handler
async def import_(warden: Warden, call: Call, asked: ImportImage) -> StoredImage:
    name, budgets = _new_name(asked.name), _under_ceiling(warden, BuildPolicy(budgets=asked.budgets)).budgets
    async with (
        warden.ledger.allocation(f"the image {name}") as allocation,
        within_budgets(allocation, budgets, f"Unpacking {asked.origin}") as place,
    ):
        made = await unpack(place, call.body(), asked.origin, budgets.disk, is_tree=asked.is_tree)
        settings = made.docker_config | ({"Cmd": list(asked.command)} if asked.command else {})
        record = Record(name=name, disk_sha256=made.disk_sha256, docker_config=settings, origin=asked.origin)
        return StoredImage(**Store(warden.home).add(record, made.disk).describe())


@BuildImage.handler
async def build(warden: Warden, call: Call, asked: BuildImage) -> ImageDetails:
    store = Store(warden.home)
    name, rules = _new_name(asked.name), _under_ceiling(warden, asked.build)
    bases = [store.resolve(reference) for reference, _ in asked.bases]
    if [base.digest for base in bases] != [digest for _, digest in asked.bases]:
        raise InputError(f"A base image of {asked.origin} changed as its build began.", "Build again.")
    made = await run_build(warden, call, name, asked.origin, asked.dockerfile, asked.args, bases, rules)
    return _details(made)


@NameImage.handler
async def name_(warden: Warden, call: Call, asked: NameImage) -> StoredImage:
    store = Store(warden.home)
    record = store.resolve(asked.target).record.model_copy(update={"name": _new_name(asked.name)})
    held = store.find(record.name)
    return StoredImage(**(held if held and held.record == record else store.add(record)).describe())


@AliasImage.handler
async def alias(warden: Warden, call: Call, asked: AliasImage) -> Aliases:
    return Aliases(aliases=Store(warden.home).alias(asked.name, asked.target))


@ListImages.handler
async def list_(warden: Warden, call: Call, asked: ListImages) -> StoredImages:
    store = Store(warden.home)
    images = [StoredImage(**image.describe()) for image in store.images()]
    return StoredImages(images=images, aliases=store.aliases(), unreadable=store.unreadable())


@RemoveImage.handler
async def remove(warden: Warden, call: Call, asked: RemoveImage) -> Removed:
    return Removed(removed=Store(warden.home).remove(asked.reference))
