"""Stores 200 images on one base, and times cells of few and many layers, beside Docker if DOCKER_HOST names a daemon.

Run it as root, on a home that nothing else is using: `python benchmarks/images.py [IMAGES]`. The base is the default
image's files. Each image adds 1 MB, and its archive leaves the base out, as a pull does.
"""

import hashlib
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import anyio
import zstandard

import stockade
from stockade.client.warden import ask
from stockade.inputs.images.pull import ensure_image, import_image
from stockade.spec.home import Home
from stockade.tools.installed import installed_tools
from stockade.tools.tree import ARCHITECTURE
from stockade.wire.host import Ping
from stockade.wire.images import RemoveImage

NAME = f"stockade-benchmark-{os.getpid()}"
OWN_BYTES, MOST_OVERHEAD_BYTES, MOST_GROWTH, MOST_SLOWER_START = 1_000_000, 5_000_000, 1.5, 1.1
LAYER_COUNTS, STARTS = (1, 10, 100), 9


def tar_of(files: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            (header := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def saved(path: Path, tag: str, stored: list[str], new: list[bytes]) -> Path:
    """An archive as `docker save` writes it, less the layers that are `stored`."""
    blobs = {digest(layer): layer for layer in new}
    layers = [*stored, *blobs]
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{each}" for each in layers]}
    config = json.dumps({"architecture": ARCHITECTURE, "os": "linux", "config": {}, "rootfs": rootfs}).encode()
    manifest = [{"Config": f"{digest(config)}.json", "RepoTags": [f"{NAME}:{tag}"], "Layers": layers}]
    empty = dict.fromkeys(stored, b"")
    path.write_bytes(
        tar_of({"manifest.json": json.dumps(manifest).encode(), manifest[0]["Config"]: config} | empty | blobs)
    )
    return path


async def timed(job) -> float:
    began = time.perf_counter()
    await job
    return time.perf_counter() - began


def median(seconds) -> float:
    return round(statistics.median(seconds), 4)


class Ours:
    def __init__(self) -> None:
        self.folder = Home.from_environment().path

    async def load(self, archive: Path, tag: str) -> None:
        await import_image(f"{NAME}:{tag}", archive)

    async def look_up(self, tag: str) -> None:
        await ensure_image(f"{NAME}:{tag}")

    async def remove(self, tags: list[str]) -> None:
        for tag in tags:
            await ask(RemoveImage(reference=f"{NAME}:{tag}"))


class Docker:
    def __init__(self) -> None:
        self.folder = Path(subprocess.check_output(["docker", "info", "-f", "{{.DockerRootDir}}"], text=True).strip())

    async def load(self, archive: Path, tag: str) -> None:
        await anyio.run_process(["docker", "load", "-qi", archive])

    async def look_up(self, tag: str) -> None:
        await anyio.run_process(["docker", "image", "inspect", f"{NAME}:{tag}"])

    async def remove(self, tags: list[str]) -> None:
        await anyio.run_process(["docker", "rmi", *(f"{NAME}:{tag}" for tag in tags)])


def used_bytes(folder: Path) -> int:
    return int(subprocess.run(["du", "-sxB1", folder], capture_output=True).stdout.split()[0])


async def family(store: Ours | Docker, archive: Path, base: bytes, count: int, tags: list[str]) -> dict[str, float]:
    async def load(tag: str, stored: list[str], new: bytes) -> float:
        seconds = await timed(store.load(saved(archive, tag, stored, [new]), tag))
        tags.append(tag)
        return seconds

    empty, stored = used_bytes(store.folder), [digest(base)]
    base_s = await load("1-layers", [], base)
    with_base = used_bytes(store.folder)
    seconds = [await load(str(number), stored, tar_of({"own": os.urandom(OWN_BYTES)})) for number in range(count)]
    with_loaded = used_bytes(store.folder)
    return {
        "base_s": round(base_s, 2),
        "base_mb": round((with_base - empty) / 1e6),
        "first_tenth_s": median(seconds[: count // 10]),
        "last_tenth_s": median(seconds[-count // 10 :]),
        "overhead_bytes": (with_loaded - with_base) // count - OWN_BYTES,
        "look_up_s": median([await timed(store.look_up("0")) for _ in range(9)]),
    }


async def starts(isolation: str) -> dict[int, float]:
    """From asking for a cell to its first command's end. No other cell has the image, so its loop devices are new."""
    seconds: dict[int, list[float]] = {count: [] for count in LAYER_COUNTS}
    async with stockade.open_run({"isolation": isolation}) as run:
        for _ in range(STARTS):
            for count in LAYER_COUNTS:
                began = time.perf_counter()
                async with run.cell(f"{NAME}:{count}-layers") as cell:
                    await cell.exec(["true"])
                    seconds[count].append(time.perf_counter() - began)
                await anyio.sleep(0.1)  # while its devices are let go
    return {count: median(each) for count, each in seconds.items()}


async def main(archive: Path, count: int) -> bool:
    await ask(Ping())
    with zstandard.open(installed_tools().tree.image_archive) as packed:
        base = tarfile.TarInfo(os.urandom(8).hex()).tobuf() + packed.read()  # one more file, so that no store has it
    figures, tags = {}, []
    try:
        figures["stockade"] = ours = await family(Ours(), archive, base, count, tags)
        small = [tar_of({f"layers/{number}": b"x"}) for number in range(max(LAYER_COUNTS))]
        for layers in LAYER_COUNTS[1:]:
            await Ours().load(saved(archive, tag := f"{layers}-layers", [digest(base)], small[1:layers]), tag)
            tags.append(tag)
        figures["start_s_by_layers"] = {isolation: await starts(isolation) for isolation in ("container", "gvisor")}
    finally:
        await Ours().remove(tags)
    if os.environ.get("DOCKER_HOST"):
        try:
            figures["docker"] = await family(Docker(), archive, base, count, tags := [])
        finally:
            await Docker().remove(tags)
    met = {
        "disk": ours["overhead_bytes"] < MOST_OVERHEAD_BYTES,
        "time": ours["last_tenth_s"] <= MOST_GROWTH * ours["first_tenth_s"],
        "start": all(each[10] <= MOST_SLOWER_START * each[1] for each in figures["start_s_by_layers"].values()),
    }
    print(json.dumps(figures | {"met": met, "load": round(os.getloadavg()[0], 1)}, indent=2))
    return all(met.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        sys.exit(not anyio.run(main, Path(folder, "image.tar"), max(int(sys.argv[1]) if sys.argv[1:] else 200, 10)))
