"""Stocks the image store. Registries, daemons and paths are read here, as the user; the warden gets bytes."""

import contextlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio.lowlevel import RunVar

from stockade.client.remote import Remote
from stockade.client.transport import image_place
from stockade.client.warden import ask
from stockade.errors import HostError, InputError
from stockade.inputs.images.downloads import download_folder
from stockade.inputs.images.tools import counted, output_of, progress, read_file, say, turn
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.cell.image import DIGEST, canonical
from stockade.spec.hosts import named_address
from stockade.spec.plan.loading import load_policy
from stockade.spec.policy.policy import Policy
from stockade.wire.images import FindImage, FindMissingLayers, ImageDetails, ImportImage, ResolveImage, StoredImage

if TYPE_CHECKING:
    from stockade.inputs.images.registry import Registry

DAEMON_PREFIX = "docker-daemon:"
_warned: RunVar[frozenset[str]] = RunVar("warned", frozenset())  # every sample asks for its images again


async def ensure_image(reference: str, *, pull: bool = True, policy: Policy | None = None) -> str:
    """Pull the image, or its alias's target, unless the store has it. The reference stays as it was asked for."""
    await ensure_described(reference, pull=pull, policy=policy)
    return reference


async def ensure_described(reference: str, *, pull: bool = True, policy: Policy | None = None) -> ImageDetails:
    found = await ask(FindImage(reference=reference))
    if found.image:
        warn_if_incomplete(found.image, reference)
        return found.image
    name = found.name
    if named_address() and name not in (reference, canonical(reference)):
        pull = False  # a host could otherwise have any image that this user may pull sent to it, by naming it an alias
    if pull and name != canonical(DEFAULT_IMAGE) and not DIGEST.fullmatch(name):
        async with turn(f"pull {name}"):
            if not (await ask(FindImage(reference=reference))).image:
                await pull_image(name, policy=policy)
    return await ask(ResolveImage(reference=reference))  # or says what is missing, and the fix


def warn_if_incomplete(image: ImageDetails, name: str) -> None:
    if (denied := image.denied) and denied.evidence not in _warned.get():
        _warned.set(_warned.get() | {denied.evidence})
        say(
            f"Warning: the build of {name} went on without {', '.join(denied.names)}, so the image may be "
            f"incomplete. Evidence: run {denied.evidence}. If it needs them, build it again. {denied.cure}"
        )


async def pull_image(reference: str, *, policy: Policy | None = None) -> StoredImage:
    """Fetch the layers that the store lacks. The warden checks each against the image's digests."""
    name = canonical(reference)
    if isinstance(remote := await image_place(), Remote):
        from stockade.client.known_hosts import meet  # slow to load, and every build imports this module

        await meet(remote)  # for its architecture
    # Likewise these.
    from stockade.inputs.images.logins import login_options
    from stockade.inputs.images.registry import Registry, host_of

    async with login_options(host_of(name)) as login:
        while True:
            with download_folder() as folder:
                if image := await _pull(name, Registry(name, folder, login), policy):
                    return image


async def _pull(name: str, registry: "Registry", policy: Policy | None) -> StoredImage | None:
    """None if a layer that was left out, because the store had it, has been removed meanwhile."""

    def failure(complaint: str) -> Exception:
        return HostError(f"The download of {name} could not be read: {complaint}", "Pull it again.")

    async with contextlib.AsyncExitStack() as turns:
        async with _download_bar(f"Pulling {name}", registry.layout):
            offer = await registry.offer()
            diff_ids = [diff_id for diff_id, _ in offer.layers or ()]
            await registry.download(offer, fetched := await _claim(diff_ids, turns))
        origin, size = f"{name} (manifest {offer.manifest})", _size(registry.layout)
        try:
            async with output_of(["tar", "-cC", registry.layout, "."], failure) as archive:
                return await store_archive(name, archive, origin, f"Unpacking {name}", size, policy=policy)
        except InputError:
            if set((await ask(FindMissingLayers(diff_ids=diff_ids))).diff_ids) <= set(fetched):
                raise
    return None


async def _claim(diff_ids: list[str], turns: contextlib.AsyncExitStack) -> list[str]:
    """The layers to fetch. Images on one base take turns, so that samples which start together fetch it once."""
    claimed = None
    while (missing := (await ask(FindMissingLayers(diff_ids=diff_ids))).diff_ids) and missing[0] != claimed:
        claimed = missing[0]
        await turns.aclose()
        await turns.enter_async_context(turn(f"layer {claimed}"))
    return missing


async def import_image(name: str, source: str | Path, *, policy: Policy | None = None) -> StoredImage:
    """`source` is a root directory, an OCI layout, a tar of either, a Docker archive, or `docker-daemon:IMAGE`."""
    canonical(name)
    label = f"Importing {name}"

    def failure(complaint: str) -> Exception:
        return InputError(
            f"{source} could not be read: {complaint}", "Check that it is there and that you may read it."
        )

    if str(source).startswith(DAEMON_PREFIX):
        save = ["docker", "save", "--", canonical(str(source).removeprefix(DAEMON_PREFIX))]
        async with output_of(save, failure) as archive:
            return await store_archive(name, archive, str(source), label, policy=policy)
    path = Path(source).absolute()
    if not os.path.exists(path):
        raise InputError(f"{source}: no such file or directory.", f"Give a path, or {DAEMON_PREFIX}IMAGE.")
    if not path.is_dir():
        return await store_archive(name, read_file(path), str(path), label, path.stat().st_size or None, policy=policy)
    pack = ["tar", "-cC", str(path), "--numeric-owner", "--xattrs", "--one-file-system", "--sparse", "."]
    async with output_of(pack, failure) as archive:
        return await store_archive(name, archive, str(path), label, policy=policy)


async def store_archive(
    name: str,
    archive: AsyncIterable[bytes],
    origin: str,
    label: str,
    size_bytes: int | None = None,
    *,
    is_tree: bool = False,
    command: Sequence[str] = (),
    policy: Policy | None = None,
) -> StoredImage:
    budgets = (policy or load_policy()).build.budgets
    asked = ImportImage(name=name, origin=origin, is_tree=is_tree, command=tuple(command), budgets=budgets)
    with progress(label, size_bytes) as show:
        return await ask(asked, body=counted(archive, show))


@contextlib.asynccontextmanager
async def _download_bar(label: str, folder: Path) -> AsyncIterator[None]:
    async def watch(show: Callable[[int], None]) -> None:
        while True:
            await anyio.sleep(0.2)
            with contextlib.suppress(FileNotFoundError):  # a layer is renamed once it is whole
                show(_size(folder))

    try:
        with progress(label) as show:
            async with anyio.create_task_group() as group:
                group.start_soon(watch, show)
                yield
                group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
