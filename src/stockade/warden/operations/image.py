"""Operations on the image store. Archives arrive as the request's body."""

from stockade.cell.build_allocation import within_budgets
from stockade.cell.waiting import in_thread
from stockade.images.build_cache import prune_caches
from stockade.images.prune import own_sizes, prune
from stockade.images.store import Image, Record, Store, chosen_name
from stockade.images.unpack import unpack
from stockade.spec.policy.build import BuildPolicy
from stockade.spec.policy.policy import Policy
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.images import (
    Aliases,
    AliasImage,
    DeniedDownloads,
    FindImage,
    FindMissingLayers,
    Found,
    ImageDetails,
    ImportImage,
    ListedImage,
    ListImages,
    MissingLayers,
    NameImage,
    PrunedImages,
    PruneImages,
    Removed,
    RemoveImage,
    ResolveImage,
    StoredImage,
    StoredImages,
)


def _store(warden: Warden, call: Call) -> Store:
    return Store(warden.home, call.caller.uid)


def _under_ceiling(warden: Warden, asked: BuildPolicy) -> BuildPolicy:
    return warden.limit(Policy(build=asked))[0].build


def details(image: Image) -> ImageDetails:
    denied = DeniedDownloads(**image.record.denied.model_dump()) if image.record.denied else None
    has_triggers = bool(image.record.docker_config.get("OnBuild"))
    return ImageDetails(**image.describe(), config=image.config, has_triggers=has_triggers, denied=denied)


@FindImage.handler
async def find(warden: Warden, call: Call, asked: FindImage) -> Found:
    store = _store(warden, call)
    image = store.find(asked.reference)
    return Found(name=store.substitute(asked.reference), image=details(image) if image else None)


@ResolveImage.handler
async def resolve(warden: Warden, call: Call, asked: ResolveImage) -> ImageDetails:
    return details(_store(warden, call).resolve(asked.reference))


@ImportImage.handler
async def import_(warden: Warden, call: Call, asked: ImportImage) -> StoredImage:
    name, budgets = chosen_name(asked.name), _under_ceiling(warden, BuildPolicy(budgets=asked.budgets)).budgets
    store = _store(warden, call)
    with store.holding(layers=(known := store.layers()).values()):
        async with (
            warden.ledger.allocation(f"the image {name}") as allocation,
            within_budgets(allocation, budgets, f"Unpacking {asked.origin}") as resources,
        ):
            made = await unpack(resources, call.body(), asked.origin, budgets.disk, is_tree=asked.is_tree, known=known)
            settings = made.docker_config | ({"Cmd": list(asked.command)} if asked.command else {})
            verified = made.verified if settings == made.docker_config else ()
            record = Record(
                name=name, layers=made.layers, docker_config=settings, origin=asked.origin, verified=verified
            )
            return StoredImage(**store.add(record, made.disks).describe())


@FindMissingLayers.handler
async def missing_layers(warden: Warden, call: Call, asked: FindMissingLayers) -> MissingLayers:
    known = _store(warden, call).layers()
    return MissingLayers(diff_ids=[diff_id for diff_id in asked.diff_ids if diff_id not in known])


@NameImage.handler
async def name_(warden: Warden, call: Call, asked: NameImage) -> StoredImage:
    store = _store(warden, call)
    record = store.resolve(asked.target).record.model_copy(update={"name": chosen_name(asked.name)})
    held = store.find(record.name)
    return StoredImage(**(held if held and held.record == record else store.add(record)).describe())


@AliasImage.handler
async def alias(warden: Warden, call: Call, asked: AliasImage) -> Aliases:
    return Aliases(aliases=_store(warden, call).alias(asked.name, asked.target))


@ListImages.handler
async def list_(warden: Warden, call: Call, asked: ListImages) -> StoredImages:
    store = _store(warden, call)
    images = []
    for image, own in zip(held := store.images(), own_sizes(held), strict=True):
        facts = image.describe()
        sizes = {"own_bytes": own, "shared_bytes": facts["size_bytes"] - own}
        images.append(ListedImage(**facts, **sizes, last_used=store.last_used(image), owner=image.owner))
    return StoredImages(images=images, aliases=store.aliases(), unreadable=store.unreadable())


@RemoveImage.handler
async def remove(warden: Warden, call: Call, asked: RemoveImage) -> Removed:
    return Removed(removed=_store(warden, call).remove(asked.reference))


@PruneImages.handler
async def prune_(warden: Warden, call: Call, asked: PruneImages) -> PrunedImages:
    done = prune(_store(warden, call), asked.unused_for, asked.keep, dry_run=asked.dry_run)
    removed = [image.reference for image in done.images]
    freed = done.freed_bytes
    # A limit on size takes every step cache, since they only save time.
    if (unused_s := 0 if asked.keep is not None else asked.unused_for) is not None:
        owner = call.caller.uid or None
        freed += await in_thread(lambda: prune_caches(warden.home, owner, unused_s, dry_run=asked.dry_run))
    return PrunedImages(removed=removed, freed_bytes=freed, kept_bytes=done.kept_bytes)
