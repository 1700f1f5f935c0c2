"""deploy/Dockerfile, built by Stockade's own BuildKit. No registry is in reach, so its base is made here."""

import hashlib
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from stockade.client.warden import ask
from stockade.host.pack import pack_tools
from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.default import make_default_image
from stockade.spec.policy.policy import Policy
from stockade.tools import pins, roots
from stockade.tools.installed import installed_tools
from stockade.wire.copies import DescribeOriginal, ExportLayer
from tests.cluster.kubernetes import CHART
from tests.cluster.programs import IMAGE, described

CHECKOUT = CHART.parents[1]
_BUILD = {"build": {"isolation": "container", "egress": {"package_sources": True}}}


async def built_image(folder: Path) -> Path:
    """As `docker save` writes it. Its base holds only apt, `useradd` and this machine's certificate authorities."""
    with mock.patch.object(roots, "pins", SimpleNamespace(DEBIAN=pins.DEBIAN, IMAGE_PACKAGES=("ca-certificates",))):
        await make_default_image("debian:13-slim", ["passwd"])
    context = folder / "context"
    for name in ("src", "deploy"):
        shutil.copytree(CHECKOUT / name, context / name)
    for path in filter(Path.is_file, CHECKOUT.iterdir()):
        shutil.copy(path, context)
    pack_tools(installed_tools(), context / "deploy/tools.pack")
    reference = await build_image(context, "deploy/Dockerfile", policy=Policy.model_validate(_BUILD))
    return await _saved(reference, folder)


async def _saved(reference: str, folder: Path) -> Path:
    original, digests = await ask(DescribeOriginal(reference=reference)), []
    with tarfile.open(saved := folder / "image.tar", "w") as archive:
        for disk in original.disks:
            with (folder / "member").open("w+b") as layer:
                await ask(ExportLayer(reference=reference, disk=disk), on_data=layer.write)
                layer.seek(0)
                digests.append(f"sha256:{hashlib.file_digest(layer, 'sha256').hexdigest()}")
            archive.add(folder / "member", disk)
        for name, content in described(
            IMAGE, original.docker_config, dict(zip(original.disks, digests, strict=True))
        ).items():
            (folder / "member").write_bytes(content)
            archive.add(folder / "member", name)
    return saved
