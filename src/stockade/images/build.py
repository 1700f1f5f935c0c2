"""Builds a Dockerfile in one jail, and unpacks the result in a second, which no RUN step has ever been in."""

import asyncio
import hashlib
import json
import re
import tarfile
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stockade.errors import InputError
from stockade.images import jail
from stockade.images.reader_jail import Workplace
from stockade.images.store import Image
from stockade.images.unpack import Unpacked, unpack
from stockade.spec.cell.manifests import Configuration, read_document
from stockade.spec.policy.build import BuildPolicy
from stockade.spec.quantities import show_size
from stockade.tools.tree import ARCHITECTURE


@dataclass(frozen=True)
class Link:
    """The way to a gateway, and what it asks each RUN step to be given."""

    connect: Sequence[str]
    environment: Mapping[str, str]
    files: Mapping[str, str]


async def build_tree(
    place: Workplace,
    origin: str,
    dockerfile: str,
    args: Mapping[str, str],
    bases: Sequence[Image],
    rules: BuildPolicy,
    context: AsyncIterable[bytes],
    listener: jail.Listener,
    link: Link,
) -> Unpacked:
    runtime = "runsc" if rules.isolation == "gvisor" else "runc"
    variables = [f"{name}={value}" for name, value in link.environment.items()]
    texts = {"Dockerfile": dockerfile, "environment": json.dumps(variables)[1:-1]}
    arguments = [rules.isolation, *(f"--build-arg={name}={value}" for name, value in args.items())]
    for number, (path, text) in enumerate(link.files.items()):
        texts[f"file-{number}"] = text
        arguments.append(f"--volume=/job/file-{number}:{path}:ro")
    for number, base in enumerate(bases):
        texts |= {f"base-{number}/{name}": text for name, text in _hollow_image(base, number).items()}
    job = jail.Job(
        script="build.sh",
        disk_bytes=rules.budgets.disk,
        arguments=arguments,
        bases=[base.disks for base in bases],
        texts=texts,
        shared={"runtime": place.tools.part_folder(runtime)},
        connect=link.connect,
        memory_file_bytes=2 * rules.budgets.memory + (4 << 30),
    )
    outcome = await jail.run(place, job, context, listener)
    if outcome.status:
        if jail.out_of_room(outcome.complaint):
            raise InputError(
                f"The build of {origin} ran out of room; its limit is {show_size(rules.budgets.disk)}.",
                "Raise `build.budgets.disk` in the policy, and check that the host's disk has room.",
            )
        ending = "\n".join(line.rstrip().rpartition("\r")[2][:400] for line in outcome.complaint.split("\n")[-12:])
        for number, base in enumerate(bases):
            ending = re.sub(rf"localhost/base-{number}\b", base.reference, ending)
        fix = "`stockade image build` shows all of its output."
        if rules.isolation == "gvisor" and re.search("not (supported|implemented)", ending):
            fix = "gVisor lacks some calls, such as setcap's. `build: {isolation: container}` has a weaker boundary."
        raise InputError(f"The build of {origin} failed:\n{ending}", fix)
    docker_config = read_document(Configuration, outcome.reply, origin).config or {}
    made = await unpack(place, _drain(outcome.output), origin, rules.budgets.disk, is_tree=True)
    return replace(made, docker_config=docker_config)


def _hollow_image(base: Image, number: int) -> dict[str, str]:
    """The files of an image in the `dir:` layout, with the base's settings and one empty layer of its own."""
    files = {"version": "Directory Transport Version: 1.1\n"}

    def blob(text: str, kind: str) -> dict[str, object]:
        files[digest := hashlib.sha256(text.encode()).hexdigest()] = text
        return {"mediaType": f"application/vnd.docker.{kind}", "digest": f"sha256:{digest}", "size": len(text)}

    root = tarfile.TarInfo(".")
    root.type, root.mode, root.mtime = tarfile.DIRTYPE, 0o755, number
    layer = blob((root.tobuf() + bytes(1024)).decode(), "image.rootfs.diff.tar")
    config = {
        "architecture": ARCHITECTURE,
        "os": "linux",
        "config": base.record.docker_config,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        "history": [{}],
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": blob(json.dumps(config), "container.image.v1+json"),
        "layers": [layer],
    }
    return files | {"manifest.json": json.dumps(manifest), "layer": str(layer["digest"]).removeprefix("sha256:")}


async def _drain(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        path.unlink()
        while chunk := await asyncio.to_thread(file.read, 1 << 20):
            yield chunk
