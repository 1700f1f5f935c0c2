"""A project's builds, and which of its services and Dockerfiles use an image that one of them makes."""

import graphlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stockade.errors import InputError
from stockade.inputs.compose import schema
from stockade.inputs.compose.forms import names_no_folder
from stockade.inputs.compose.services import Translator
from stockade.inputs.compose.sources import Declared
from stockade.inputs.dockerfile.needs import read_needs
from stockade.spec.cell.image import canonical
from stockade.spec.files import read_text

_BUILT_BY = "stockade/built-by-service"  # with a service's name as its tag, it stands for `service:NAME`


@dataclass(frozen=True)
class ImageBuild:
    context: Path
    dockerfile: Path | str  # a string is the Dockerfile itself
    args: dict[str, str]
    target: str | None
    bases: tuple[str, ...]
    contexts: dict[str, Path | str]  # a string is an image


def read_build(build: schema.BuildSection, directory: Path, translator: Translator) -> ImageBuild:
    files = translator.sources.files
    context = files.vet(os.path.expanduser(build.context), directory)
    if not os.path.isdir(context):
        raise InputError(f"the build context `{build.context}` is not a folder here.", "Name a folder on this host.")
    dockerfile = context / build.dockerfile
    if not build.dockerfile_inline and not os.path.isfile(files.vet(build.dockerfile, context)):
        raise InputError(f"there is no Dockerfile at {dockerfile}.", "Correct `build.context` or `build.dockerfile`.")
    inline = build.dockerfile_inline and build.dockerfile_inline + "\n"
    args = translator.filled(build.args)
    source = "`dockerfile_inline`" if inline else dockerfile
    named = {name: _context(name, given, directory, translator) for name, given in build.additional_contexts.items()}
    needs = read_needs(inline or read_text(dockerfile), source, args, build.target, named)
    return ImageBuild(context, inline or dockerfile, args, build.target, tuple(needs.bases), named)


def _context(name: str, given: str, directory: Path, translator: Translator) -> Path | str:
    if given.startswith("docker-image://"):
        return canonical(given.removeprefix("docker-image://"))
    if given.startswith("service:"):
        return canonical(f"{_BUILT_BY}:{given.removeprefix('service:')}")
    if not names_no_folder(given):
        folder = translator.sources.files.vet(os.path.expanduser(given), directory)
        if os.path.isdir(folder):
            return folder
    raise InputError(
        f"`{name}` in `build.additional_contexts` is `{given}`, which is not a folder here.",
        "Name a folder of the task, `service:NAME` or `docker-image://NAME`.",
    )


def suppliers(services: Mapping[str, Declared], builds: Mapping[str, ImageBuild]) -> dict[str, dict[str, str]]:
    """For each service, the image names that it takes from another's build, and whose. Suppliers come first."""
    names = {name: canonical(each.service.image) for name, each in services.items() if each.service.image}
    makers: dict[str, list[str]] = {}
    for name, image in names.items():
        if services[name].service.build or "build" in services[name].waiting:
            makers.setdefault(image, []).append(name)
    makers |= {
        f"{_BUILT_BY}:{name}": [name]
        for name, each in services.items()
        if each.service.build or "build" in each.waiting
    }
    taken: dict[str, dict[str, str]] = {name: {} for name in services}
    for name in services:
        for image in builds[name].bases if name in builds else [names.get(name, "")]:
            # A build that starts from its own name means the image as it was before.
            if image in makers and name not in makers[image]:
                first, *others = makers[image]
                known = [other for other in others if first in builds and other in builds]
                if rival := next((other for other in known if builds[other] != builds[first]), None):
                    raise InputError(
                        f"`{name}` uses the image {image}, which `{first}` and `{rival}` build differently.",
                        "Give one of them another `image`.",
                    )
                taken[name][image] = first
            elif image.startswith(f"{_BUILT_BY}:"):
                raise InputError(
                    f"`{name}` has the context `service:{image.partition(':')[2]}`, which no other service builds.",
                    "Name a service that has a `build`, and that no profile leaves out.",
                )
    try:
        order = graphlib.TopologicalSorter({name: each.values() for name, each in taken.items()}).static_order()
        return {name: taken[name] for name in order}
    except graphlib.CycleError as error:
        circle = " -> ".join(error.args[1])
        raise InputError(f"the builds start from one another in a circle: {circle}.", "Change one FROM.") from None
