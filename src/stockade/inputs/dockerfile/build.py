"""Builds a Dockerfile, once: the result is stored under a name that is the hash of all that went into it."""

import hashlib
import json
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path

from anyio import to_thread

from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.inputs.dockerfile.context import context_digest, list_context, pack_context
from stockade.inputs.dockerfile.rewrite import Recipe, read_recipe
from stockade.inputs.images.pull import ensure_described, warn_if_incomplete
from stockade.inputs.images.tools import progress, say, turn
from stockade.spec.cell.image import canonical
from stockade.spec.files import read_text
from stockade.spec.plan.loading import load_policy
from stockade.spec.policy.policy import Policy
from stockade.wire.images import BuildImage, FindBuild, ImageDetails, NameImage

_RECIPE_VERSION = 2  # raise it when the same inputs would build another image


async def build_image(
    context: Path,
    dockerfile: Path | str = "Dockerfile",
    *,
    args: Mapping[str, str] | None = None,
    target: str | None = None,
    policy: Policy | None = None,
    name: str | None = None,
    built: Mapping[str, str] | None = None,
    cache: bool = True,
    verbose: bool = False,
) -> str:
    """The reference of the built image.

    `dockerfile` is a path, relative to the context unless absolute, or else a string of several lines that is the
    Dockerfile itself. `name` is a second name for the result. `built` holds the images to use for bases of those names.
    """
    policy, args, context = policy or load_policy(), dict(args or {}), Path(context).absolute()
    rules = policy.build
    name = name and canonical(name)
    if not os.path.isdir(context):
        raise InputError(f"The build context {context} is not a directory.", "Give the folder that COPY reads from.")
    if isinstance(dockerfile, str) and re.search(r"\n|^FROM\s", dockerfile, re.IGNORECASE):
        path, text, source = context / "Dockerfile", dockerfile, f"the inline Dockerfile of {context}"
    else:
        path = context / dockerfile
        text, source = read_text(path), str(path)
    recipe = read_recipe(text, source, args, target)

    # A Dockerfile that copies nothing is the same build wherever it lies, and whatever logs are written beside it.
    copies = any(map(_reads_context, recipe.text.split("\n")))
    wanted = [(built or {}).get(base, base) for base in recipe.bases]
    bases = [await ensure_described(base, policy=policy) for base in wanted]
    copies = copies or any(base.has_triggers for base in bases)
    entries = tuple(await to_thread.run_sync(list_context, context, path, rules.budgets.disk)) if copies else ()
    files = await to_thread.run_sync(context_digest, context, entries) if copies else None
    added = {key: hashlib.sha256(content).hexdigest() for key, content in recipe.files.items()}
    digest = hashlib.sha256(json.dumps([_RECIPE_VERSION, files, added], sort_keys=True).encode()).hexdigest()

    cached = FindBuild(dockerfile=recipe.text, args=args, context=digest, bases=wanted, build=rules)
    found = await ask(cached)
    if not (image := cache and found.image):
        async with turn(f"build {found.name}"):
            if not (image := cache and (await ask(cached)).image):
                asked = BuildImage(**dict(cached), origin=source)
                image = await _build(asked, recipe, pack_context(context, entries, recipe.files), verbose)
    warn_if_incomplete(image, source)
    if name:
        await ask(NameImage(name=name, target=image.reference))
    return image.reference


def _reads_context(line: str) -> bool:
    keyword, _, rest = line.partition(" ")
    return (keyword in ("COPY", "ADD") and not rest.startswith("--from=")) or (keyword == "RUN" and "--mount" in rest)


async def _build(asked: BuildImage, recipe: Recipe, archive: Iterator[bytes], verbose: bool) -> ImageDetails:
    with progress(f"Building {asked.origin}") as show:
        pending = b""

        def log(chunk: bytes) -> None:
            nonlocal pending
            *lines, pending = (pending[-4096:] + chunk).split(b"\n")
            for line in (line.decode(errors="replace").rstrip("\r").rpartition("\r")[2] for line in lines):
                if verbose or re.match(r"(\[\d+/\d+\] )?STEP \d", line):
                    named = re.sub(r"localhost/base-(\d+)", lambda found: _base(recipe, found), line)
                    say(f"  {named if verbose else named[:160]}")

        return await ask(asked, body=_off_the_loop(archive, show), on_data=log)


def _base(recipe: Recipe, found: re.Match[str]) -> str:
    return next((base for number, base in enumerate(recipe.bases) if str(number) == found[1]), found[0])


async def _off_the_loop(archive: Iterator[bytes], show: Callable[[int], None]) -> AsyncIterator[bytes]:
    def batch() -> bytes:
        gathered = bytearray()
        for piece in archive:
            gathered += piece
            if len(gathered) >= 1 << 20:
                break
        return bytes(gathered)

    done = 0
    while chunk := await to_thread.run_sync(batch):
        show(done := done + len(chunk))
        yield chunk
