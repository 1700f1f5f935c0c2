"""Builds a Dockerfile, once: the result is stored under a name that is the hash of all that went into it."""

import contextlib
import functools
import os
import re
import tarfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from pathlib import Path

import anyio
from anyio import to_thread

from stockade.client.warden import ask
from stockade.errors import HostError, InputError
from stockade.inputs.dockerfile.context import ContextChangedError, Entry, context_digest, list_context, pack_context
from stockade.inputs.dockerfile.needs import EVERYTHING, context_name, read_needs
from stockade.inputs.dockerfile.progress import BuildProgress
from stockade.inputs.images.pull import ensure_described, warn_if_incomplete
from stockade.inputs.images.tools import progress, turn
from stockade.spec.cell.image import canonical
from stockade.spec.digests import digest_of
from stockade.spec.files import read_text
from stockade.spec.hosts import named_address
from stockade.spec.plan.loading import load_policy
from stockade.spec.policy.policy import Policy
from stockade.wire.builds import BuildImage, Built, FindBuild, Recipe
from stockade.wire.images import NameImage

_REREADINGS = 3
_Contexts = dict[str, tuple[Path, tuple[Entry, ...]]]  # by their folders in the request's body


async def build_image(
    context: Path,
    dockerfile: Path | str = "Dockerfile",
    *,
    args: Mapping[str, str] | None = None,
    target: str | None = None,
    policy: Policy | None = None,
    name: str | None = None,
    built: Mapping[str, str] | None = None,
    contexts: Mapping[str, Path | str] | None = None,
    service: str | None = None,
    cache: bool = True,
    verbose: bool = False,
) -> str:
    """The reference of the built image.

    `dockerfile` is a path, relative to the context unless absolute, or else a string of several lines that is the
    Dockerfile itself. `name` is a second name for the result. `built` holds the images to use for bases of those names,
    and `contexts` are the named ones, each a folder or else an image. Each `service` has a step cache of its own, so
    that it never waits for another.
    """
    policy, args, context = policy or load_policy(), dict(args or {}), Path(context).absolute()
    name, given = name and canonical(name), {context_name(key): each for key, each in (contexts or {}).items()}
    named = {key: each for key, each in sorted(given.items()) if isinstance(each, Path)}
    images = {key: canonical(each) for key, each in given.items() if isinstance(each, str)}
    for folder in (context, *named.values()):
        if not os.path.isdir(folder):
            raise InputError(f"The build context {folder} is not a directory.", "Give the folder that COPY reads from.")
    if isinstance(dockerfile, str) and re.search(r"\n|^FROM\s", dockerfile, re.IGNORECASE):
        path, text, source = context / "Dockerfile", dockerfile, f"the inline Dockerfile of {context}"
    else:
        path = context / dockerfile
        text, source = read_text(path), str(path)
    needs = read_needs(text, source, args, target, named | images)
    scope, bases = digest_of([str(context), source, target, service]), needs.bases

    while True:
        wanted = {base: (built or {}).get(base, base) for base in bases}
        # Another host could otherwise have any image that this user may pull sent to it, by asking for it as a base.
        may_pull = needs.bases if named_address() else wanted.values()
        described = [await ensure_described(base, pull=base in may_pull, policy=policy) for base in wanted.values()]
        reads = EVERYTHING if any(base.has_triggers for base in described) else needs.reads
        recipe = Recipe(
            dockerfile=text, args=args, target=target, bases=wanted, folders=tuple(named), images=images, files=""
        )
        asked = BuildImage(recipe=recipe, policy=_for_builds(policy), cache_scope=scope, origin=source, cache=cache)
        read = functools.partial(_read, context, path, reads, named.values(), policy.build.budgets.disk)
        answer = await _from_steady_files(asked, read, verbose)
        if image := answer.image:
            break
        if not (unforeseen := [base for base in map(canonical, answer.missing) if base not in bases]):
            raise HostError(f"The builder did not take {', '.join(answer.missing)} as a base of {source}.")
        bases = [*bases, *unforeseen]
    warn_if_incomplete(image, source)
    if name:
        await ask(NameImage(name=name, target=image.reference))
    return image.reference


def _for_builds(policy: Policy) -> Policy:
    """Without what only cells use, which the host's ceiling might refuse."""
    kept = policy.model_fields_set & {"isolation", "allow_emulation", "microvm", "build"}
    return Policy(**{key: getattr(policy, key) for key in kept})


def _read(
    context: Path, dockerfile: Path, reads: frozenset[str], named: Iterable[Path], max_bytes: int
) -> tuple[_Contexts, str]:
    listed = {"context": (context, tuple(list_context(context, dockerfile, max_bytes, reads)))}
    listed |= {f"named-{n}": (root, tuple(list_context(root, None, max_bytes))) for n, root in enumerate(named)}
    return listed, digest_of([context_digest(*each) for each in listed.values()])


async def _from_steady_files(asked: BuildImage, read: Callable[[], tuple[_Contexts, str]], verbose: bool) -> Built:
    """`COPY .` may take in the log of the very evaluation that waits for the build."""

    async def attempt() -> Built:
        contexts, files = await to_thread.run_sync(read)
        recipe = asked.recipe.model_copy(update={"files": files})
        return await _find_or_build(asked.model_copy(update={"recipe": recipe}), contexts, verbose)

    for _ in range(_REREADINGS):
        with contextlib.suppress(ContextChangedError):
            return await attempt()
    return await attempt()


async def _find_or_build(asked: BuildImage, contexts: _Contexts, verbose: bool) -> Built:
    find = FindBuild(recipe=asked.recipe, policy=asked.policy, cache_scope=asked.cache_scope)
    if asked.cache and (found := await ask(find)).image:
        return found
    async with turn(f"build {digest_of(asked.recipe.model_dump(mode='json'))}"):
        if asked.cache and (found := await ask(find)).image:
            return found
        if asked.policy.build.egress.package_sources:
            from stockade.inputs.dockerfile.recent_sources import recent_package_sources  # slow to load

            sources = await to_thread.run_sync(recent_package_sources, asked.cache)
            asked = asked.model_copy(update={"package_sources": sources})
        steps = BuildProgress(asked.origin, verbose)
        try:
            with progress(f"Building {asked.origin}") as show:
                async with _keeping_evidence() as on_run, anyio.create_task_group() as group:
                    group.start_soon(steps.remind)
                    answer = await ask(
                        asked, body=_off_the_loop(_archive(contexts), show), on_data=steps.take, on_run=on_run
                    )
                    group.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return answer


def _keeping_evidence() -> contextlib.AbstractAsyncContextManager[Callable[[str], None] | None]:
    if not named_address():
        return contextlib.nullcontext()
    from stockade.client.kept_evidence import keeping_evidence  # a tenth of the command's start

    return keeping_evidence()


def _archive(contexts: _Contexts) -> Iterator[bytes]:
    for folder, (root, entries) in contexts.items():
        yield from pack_context(root, entries, folder)
    yield bytes(2 * tarfile.BLOCKSIZE)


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
