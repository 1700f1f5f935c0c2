"""Operations on the image store. Archives and build contexts arrive as the request's body."""

from typing import TYPE_CHECKING

from pydantic import Field

from stockade.cell.build_allocation import within_budgets
from stockade.engine.framing import Message
from stockade.errors import InputError
from stockade.images.store import Image, Record, Store
from stockade.images.unpack import unpack
from stockade.spec.cell.image import DIGEST, canonical
from stockade.spec.document import Frozen
from stockade.spec.policy.build import BuildBudgets, BuildPolicy
from stockade.spec.policy.policy import Policy
from stockade.warden.build import could_do_better, run_build
from stockade.warden.call import Call

if TYPE_CHECKING:
    from stockade.warden.warden import Warden


class _Reference(Frozen):
    reference: str


class _Cached(_Reference):
    build: BuildPolicy


class _Alias(Frozen):
    name: str
    target: str


class _Import(Frozen):
    name: str
    origin: str = Field(max_length=4096)
    is_tree: bool = False
    command: tuple[str, ...] = ()  # for a tree, which has no settings of its own
    budgets: BuildBudgets


class _Build(Frozen):
    name: str
    origin: str = Field(max_length=4096)
    dockerfile: str
    args: dict[str, str]
    bases: tuple[tuple[str, str], ...] = Field(max_length=64)  # each as it was asked for, with its digest
    build: BuildPolicy


def _new_name(name: str) -> str:
    if DIGEST.fullmatch(name):
        raise InputError(f"{name} is a digest, which only an image's content can give it.", "Choose a name.")
    return canonical(name)


def _under_ceiling(warden: "Warden", asked: BuildPolicy) -> BuildPolicy:
    return warden.limit(Policy(build=asked))[0].build


def _for_builds(image: Image) -> Message:
    denied = image.record.denied and image.record.denied.model_dump(mode="json")
    return image.describe() | {"has_triggers": bool(image.record.docker_config.get("OnBuild")), "denied": denied}


async def find(warden: "Warden", call: Call) -> Message:
    store, reference = Store(warden.home), call.parse(_Reference).reference
    image = store.find(reference)
    return {"name": store.substitute(reference), "image": image and _for_builds(image)}


async def cached(warden: "Warden", call: Call) -> Message:
    """The stored build, unless it went without downloads that these rules might give it."""
    asked = call.parse(_Cached)
    image = Store(warden.home).find(asked.reference)
    denied = image and image.record.denied
    if denied and could_do_better(denied, _under_ceiling(warden, asked.build), warden.home):
        image = None
    return {"image": image and _for_builds(image)}


async def resolve(warden: "Warden", call: Call) -> Message:
    image = Store(warden.home).resolve(call.parse(_Reference).reference)
    return _for_builds(image) | {"config": image.config.model_dump(mode="json")}


async def import_(warden: "Warden", call: Call) -> Message:
    asked = call.parse(_Import)
    name, budgets = _new_name(asked.name), _under_ceiling(warden, BuildPolicy(budgets=asked.budgets)).budgets
    async with (
        warden.ledger.allocation(f"the image {name}") as allocation,
        within_budgets(allocation, budgets, f"Unpacking {asked.origin}") as place,
    ):
        made = await unpack(place, call.body(), asked.origin, budgets.disk, is_tree=asked.is_tree)
        settings = made.docker_config | ({"Cmd": list(asked.command)} if asked.command else {})
        record = Record(name=name, disk_sha256=made.disk_sha256, docker_config=settings, origin=asked.origin)
        return Store(warden.home).add(record, made.disk).describe()


async def build(warden: "Warden", call: Call) -> Message:
    asked, store = call.parse(_Build), Store(warden.home)
    name, rules = _new_name(asked.name), _under_ceiling(warden, asked.build)
    bases = [store.resolve(reference) for reference, _ in asked.bases]
    if [base.digest for base in bases] != [digest for _, digest in asked.bases]:
        raise InputError(f"A base image of {asked.origin} changed as its build began.", "Build again.")
    made = await run_build(warden, call, name, asked.origin, asked.dockerfile, asked.args, bases, rules)
    return _for_builds(made)


async def name_(warden: "Warden", call: Call) -> Message:
    asked, store = call.parse(_Alias), Store(warden.home)
    record = store.resolve(asked.target).record.model_copy(update={"name": _new_name(asked.name)})
    held = store.find(record.name)
    return (held if held and held.record == record else store.add(record)).describe()


async def alias(warden: "Warden", call: Call) -> Message:
    asked = call.parse(_Alias)
    return {"aliases": Store(warden.home).alias(asked.name, asked.target)}


async def list_(warden: "Warden", call: Call) -> Message:
    store = Store(warden.home)
    images = [image.describe() for image in store.images()]
    return {"images": images, "aliases": store.aliases(), "unreadable": store.unreadable()}


async def remove(warden: "Warden", call: Call) -> Message:
    return {"removed": Store(warden.home).remove(call.parse(_Reference).reference)}


OPERATIONS = {
    "image.find": find,
    "image.cached": cached,
    "image.resolve": resolve,
    "image.import": import_,
    "image.build": build,
    "image.name": name_,
    "image.alias": alias,
    "image.list": list_,
    "image.remove": remove,
}
