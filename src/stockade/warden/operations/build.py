"""Builds. An image's name is the hash of its recipe and its bases, and belongs to the user who built it."""

import contextlib

from stockade.cell.builder import step_isolation
from stockade.cell.network.gateway import RunState
from stockade.images.store import Image, Store, build_name
from stockade.spec.policy.host_policy import read_host_policy
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.policy_files import PolicyFiles
from stockade.tools import pins
from stockade.warden.build import Build, MissingBasesError, could_do_better
from stockade.warden.call import Call
from stockade.warden.operations.image import details
from stockade.warden.operations.run import choose_isolation
from stockade.warden.warden import Warden
from stockade.wire.builds import BuildImage, Built, FindBuild, OfRecipe, Recipe


def _may_mount_cache(text: str) -> bool:
    return "--mount" in text and ("cache" in text or "type=$" in text)


def _name(asked: OfRecipe, bases: dict[str, Image]) -> str:
    # What a cache mount holds can enter the image, so another task with the same Dockerfile must not be given it.
    lines = [asked.recipe.dockerfile, *(str(base.record.docker_config.get("OnBuild")) for base in bases.values())]
    scope = asked.cache_scope if _may_mount_cache("".join(lines).lower()) else None
    inputs = [pins.version("buildkit"), asked.recipe.model_dump(mode="json", exclude={"bases"}), list(bases), scope]
    return build_name(inputs, list(bases.values()))


def _bases(recipe: Recipe, store: Store) -> dict[str, Image]:
    return {name: store.resolve(reference) for name, reference in sorted(recipe.bases.items())}


@FindBuild.handler
async def find_build(warden: Warden, call: Call, asked: FindBuild) -> Built:
    store = Store(warden.home, call.caller.uid)
    image = store.find(_name(asked, _bases(asked.recipe, store)))
    denied = image and image.record.denied
    if denied and could_do_better(denied.rules_digest, warden.limit(asked.policy)[0].build, warden.home):
        image = None
    return Built(image=details(image) if image else None)


@BuildImage.handler
async def build_image(warden: Warden, call: Call, asked: BuildImage) -> Built:
    warden.require_in_use(call.caller)
    store, (policy, _) = Store(warden.home, call.caller.uid), warden.limit(asked.policy)
    isolation, rules = step_isolation(policy, (await choose_isolation(warden, policy))[0]), policy.build
    ceiling = read_host_policy(warden.home)
    gateways = RunState(
        Policy(isolation=isolation, budgets=rules.budgets, egress=rules.egress, mirror=rules.mirror),
        warden.home,
        PolicyFiles(package_sources=asked.package_sources).model_dump_json().encode(),
        ceiling.build.egress if ceiling else None,
    )
    bases = _bases(asked.recipe, store)
    with contextlib.closing(gateways), store.holding(images=bases.values()):
        build = Build(warden, call, asked, _name(asked, bases), bases, policy, isolation, gateways)
        try:
            return Built(image=details(await build.run()))
        except MissingBasesError as error:
            return Built(image=None, missing=error.args)
