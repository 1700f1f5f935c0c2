"""Makes the default image from Debian's packages, so that a first run needs no registry."""

import os
import re
from collections.abc import AsyncIterable, Sequence

from stockade.client.jobs import Asker, job_on
from stockade.client.remote import Remote
from stockade.client.transport import image_place
from stockade.client.warden import ask
from stockade.errors import HostError, InputError
from stockade.inputs.images.pull import store_archive
from stockade.inputs.images.tools import output_of, read_file, scratch_folder, turn
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.cell.image import canonical
from stockade.spec.document import Frozen
from stockade.spec.home import Home
from stockade.spec.plan.loading import load_policy
from stockade.spec.policy.build import BuildPolicy
from stockade.spec.policy.policy import Policy
from stockade.tools import pins
from stockade.tools.archive import known_archive
from stockade.tools.installed import installed_tools
from stockade.tools.roots import Roots, complaint_of
from stockade.wire.images import FindImage, StoredImage

PYTHONS = {"bookworm": "3.11", "trixie": "3.13"}  # of each release that a default image has been made from


async def ensure_default_image() -> StoredImage:
    async with turn("the default image"):
        found = await ask(FindImage(reference=DEFAULT_IMAGE))
        return found.image or await make_default_image()


class _Order(Frozen):
    name: str
    packages: tuple[str, ...]
    build: BuildPolicy


async def serve_image(asker: Asker) -> None:
    order = await asker.receive(_Order)
    asker.answer(await make_default_image(order.name, order.packages, policy=Policy(build=order.build)))


async def make_default_image(
    name: str = DEFAULT_IMAGE, packages: Sequence[str] = (), *, policy: Policy | None = None
) -> StoredImage:
    canonical(name)
    check_package_names(packages)
    if isinstance(remote := await image_place(), Remote):  # it takes the tools, and the host's kind of processor
        async with job_on(remote, "image") as job:
            await job.send(_Order(name=name, packages=tuple(packages), build=(policy or load_policy()).build))
            return await job.receive(StoredImage)
    tree = installed_tools().tree

    async def store(archive: AsyncIterable[bytes], label: str) -> StoredImage:
        origin = " ".join(["mmdebstrap", pins.DEBIAN, *packages])
        return await store_archive(name, archive, origin, label, is_tree=True, command=["bash"], policy=policy)

    def failure(complaint: str) -> Exception:
        fix = "Check the packages' names, and that this host reaches Debian's archive."
        return HostError(f"mmdebstrap could not make the image:\n{complaint_of(complaint)}", fix)

    if not packages:
        return await store(read_file(tree.image_archive), f"Storing {name}")
    if os.geteuid() != 0:
        raise HostError("Only root may make an image from Debian's packages.", "Run the command with sudo.")
    with scratch_folder() as folder:
        argv = Roots(tree, known_archive(Home.from_environment()), folder).image("-", packages)
        async with output_of(argv, failure) as archive:
            return await store(archive, f"Making {name} from Debian's packages, which takes about a minute")


async def default_release() -> str:
    """The Debian release of the default image. One that an earlier Stockade made is kept, and may be older."""
    image = (await ask(FindImage(reference=DEFAULT_IMAGE))).image
    made_from = image.origin.split()[:2] if image else []
    return next((release for release in PYTHONS if made_from == ["mmdebstrap", release]), pins.DEBIAN)


def check_package_names(packages: Sequence[str]) -> None:
    for package in packages:
        if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+](:[a-z0-9]+)?(=[A-Za-z0-9.+:~-]+)?", package):
            raise InputError(
                f"{package!r} is not a Debian package's name.", "Write NAME or NAME=VERSION, in lower case."
            )
