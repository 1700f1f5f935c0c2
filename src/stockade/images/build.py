"""What the builder is told and what it answers. tools/builder has the other end.

A step may have taken the builder over, so its report decides nothing but this build's own image.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from pathlib import Path

from pydantic import Field, NonNegativeInt, ValidationError

from stockade.errors import InputError
from stockade.images.reader_jail import JailResources
from stockade.images.store import Image, Layer
from stockade.images.unpack import WaitingJail
from stockade.spec.cell.manifests import MAX_LAYERS, Configuration
from stockade.spec.document import Frozen
from stockade.tools.tree import host_authorities

MAX_REPORT_BYTES = 4 << 20
_LAYERS_AT_ONCE = 4


class BuiltLayer(Frozen):
    id: str = Field(max_length=100)
    bytes: NonNegativeInt  # zero for one that the store already has


class Step(Frozen):
    """A RUN or an ADD."""

    name: str = Field(max_length=100)
    cached: bool = False
    started: float
    completed: float  # zero if it never did


class Report(Frozen):
    image: Configuration | None = None
    base: str | None = None
    layers: tuple[BuiltLayer, ...] = Field((), max_length=1000)
    steps: tuple[Step, ...] = Field((), max_length=10_000)
    missing: tuple[str, ...] = Field((), max_length=64)
    error: str = ""
    line: int = 0
    output: str = ""


def job_line(
    dockerfile: str,
    options: Mapping[str, str],
    bases: Mapping[str, Image],
    stored: Collection[str],
    environment: Mapping[str, str],
    files: Mapping[str, bytes],
    processors: float,
) -> bytes:
    """`environment` and `files` are what the gateway gives each step. `bases` are by the Dockerfile's names."""
    authorities = files.get(environment.get("SSL_CERT_FILE", "")) or host_authorities().read_bytes()
    job = {
        "dockerfile": dockerfile,
        "options": {**options, "cmdline": ""},  # with which it ignores `# syntax`, and fetches no other front end
        "bases": [
            {"name": name, "digest": base.digest, "config": base.record.docker_config} for name, base in bases.items()
        ],
        "stored": list(stored),
        "environment": [f"{name}={value}" for name, value in environment.items()],
        "files": {path: content.decode(errors="replace") for path, content in files.items()},
        "authorities": authorities.decode(errors="replace"),
        "processors": processors,
    }
    return json.dumps(job).encode() + b"\n"


def read_report(output: Path) -> Report | None:
    """None if the builder did not live to write one."""
    with output.open("rb") as file:
        file.seek(max(0, (size := output.stat().st_size) - 8))
        if not 0 < (length := int.from_bytes(file.read(8))) <= min(MAX_REPORT_BYTES, size - 8):
            return None
        file.seek(size - 8 - length)
        try:
            return Report.model_validate_json(file.read(length))
        except ValidationError:
            return None


async def unpack_layers(
    resources: JailResources, waiting: WaitingJail, output: Path, built: Sequence[BuiltLayer], origin: str
) -> dict[str, tuple[Layer, Path]]:
    """The layers that were sent, by the builder's names. Each is read in a jail that no step has been in.

    The largest, which the others would all wait for, gets the jail that is `waiting`.
    """
    if len(built) > MAX_LAYERS:
        raise too_many_layers(origin)
    turns, start, tasks = asyncio.Semaphore(_LAYERS_AT_ONCE), 0, {}
    largest = max(built, key=lambda layer: layer.bytes, default=None)

    async def unpack(start: int, layer: BuiltLayer) -> tuple[Layer, Path]:
        async with turns:
            jail = waiting if layer is largest else await WaitingJail.start(resources, waiting.disk_bytes)
            try:
                return await jail.unpack(_part(output, start, layer.bytes), origin)
            finally:
                jail.dismiss()

    try:
        async with asyncio.TaskGroup() as group:
            for layer in built:
                if layer.bytes:
                    tasks[layer.id] = group.create_task(unpack(start, layer))
                start += layer.bytes
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return {name: task.result() for name, task in tasks.items()}


def too_many_layers(origin: str) -> InputError:
    return InputError(f"{origin} makes an image of more than {MAX_LAYERS} layers.", "Join some of its RUN lines.")


async def _part(path: Path, start: int, size: int) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        file.seek(min(start, path.stat().st_size))
        while chunk := await asyncio.to_thread(file.read, min(size, 1 << 20)):
            size -= len(chunk)
            yield chunk
