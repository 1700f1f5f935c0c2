"""Times builds beside Docker's BuildKit in one run, and builds many images on one base.

Run it as root, on a home that nothing else is using: `python benchmarks/builds.py [IMAGES]`. DOCKER_HOST must name a
daemon whose client has buildx. The base is the default image's files, and no step uses the network. Both builders are
called as commands, so the times include each one's start. `gvisor` is the default for steps, and is what is judged.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
import zstandard

from stockade.client.warden import ask_now
from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.pull import import_image
from stockade.spec.home import Home
from stockade.spec.policy.policy import Policy
from stockade.tools.installed import installed_tools
from stockade.wire.images import ListImages, RemoveImage

BASE = f"stockade-benchmark-{os.getpid()}"
ROUNDS, OWN_BYTES = 3, 1_000_000
MOST_FIRST, MOST_REBUILD, MOST_OVERHEAD_BYTES, MOST_GROWTH = 1.5, 2, 5_000_000, 1.5
# As a task's Dockerfile does: an account, an installation of some 1,500 files, and then the task's own.
DOCKERFILE = f"""\
FROM {BASE}
RUN useradd --create-home runner && echo %(round)s >/round
RUN python3 -m venv /opt/venv
COPY . /app
RUN chown -R runner /app && echo %(edit)s >/app/flag
"""


def timed(*command: str | Path) -> float:
    began = time.perf_counter()
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began


def used_bytes(folder: Path) -> int:
    return int(subprocess.check_output(["du", "-sxB1", folder]).split()[0]) if folder.exists() else 0


def beside_docker(folder: Path) -> dict[str, dict[str, float]]:
    """The builders take turns, so that a change in the host's load falls on all."""
    commands: dict[str, list[str | Path]] = {"docker": ["docker", "buildx", "build", "--network=none", f"-t{BASE}:app"]}
    for isolation in ("gvisor", "container"):
        (policy := folder / f"{isolation}.yaml").write_text(f"isolation: gvisor\nbuild: {{isolation: {isolation}}}")
        commands[isolation] = [sys.executable, "-m", "stockade", "image", "build", f"--policy={policy}"]
    times: dict[str, dict[str, list[float]]] = {name: {"first_s": [], "rebuild_s": []} for name in commands}
    for number in range(ROUNDS):
        for name, command in commands.items():
            (context := folder / f"{name}-{number}").mkdir()
            for file in range(100):
                (context / f"file-{file}").write_bytes(os.urandom(10_000))
            (context / ".dockerignore").write_text("Dockerfile")
            for figure, taken in times[name].items():
                (context / "Dockerfile").write_text(DOCKERFILE % {"round": f"{BASE}-{context.name}", "edit": figure})
                taken.append(timed(*command, context))
    return {name: {key: round(statistics.median(each), 3) for key, each in by.items()} for name, by in times.items()}


async def family(folder: Path, count: int) -> dict[str, float]:
    """Each image has a folder and a Dockerfile of its own, as the samples of a benchmark do."""
    home, seconds = Home.from_environment(), []
    places = {"image": home.images, "step_cache": home.path / "build-caches"}
    before = {name: used_bytes(place) for name, place in places.items()}
    for number in range(count):
        (context := folder / f"sample-{number}").mkdir()
        (context / "own").write_bytes(os.urandom(OWN_BYTES))
        began = time.perf_counter()
        await build_image(context, f"FROM {BASE}\nCOPY own /\n", policy=Policy(isolation="gvisor"))
        seconds.append(time.perf_counter() - began)
        shutil.rmtree(context)
    each = {f"{name}_bytes": (used_bytes(place) - before[name]) // count for name, place in places.items()}
    return each | {
        "overhead_bytes": sum(each.values()) - OWN_BYTES,
        "first_tenth_s": round(statistics.median(seconds[: count // 10]), 3),
        "last_tenth_s": round(statistics.median(seconds[-(count // 10) :]), 3),
    }


def main(folder: Path, count: int) -> bool:
    with zstandard.open(installed_tools().tree.image_archive) as packed, (folder / "base.tar").open("wb") as tar:
        shutil.copyfileobj(packed, tar)
    timed("docker", "import", folder / "base.tar", BASE)
    caches = Home.from_environment().path / "build-caches"
    earlier = {image.reference for image in ask_now(ListImages()).images}, set(caches.glob("*/*"))
    try:
        anyio.run(import_image, BASE, folder / "base.tar")
        times, images = beside_docker(folder), anyio.run(family, folder, count)
    finally:
        subprocess.run(["docker", "rmi", f"{BASE}:app", BASE], capture_output=True)
        for reference in {image.reference for image in ask_now(ListImages()).images} - earlier[0]:
            ask_now(RemoveImage(reference=reference))
        for cache in set(caches.glob("*/*")) - earlier[1]:
            shutil.rmtree(cache)
    ratios = {
        name: {key: round(taken / times["docker"][key], 2) for key, taken in times[name].items()}
        for name in ("gvisor", "container")
    }
    met = {
        "first_build": ratios["gvisor"]["first_s"] <= MOST_FIRST,
        "rebuild": ratios["gvisor"]["rebuild_s"] <= MOST_REBUILD,
        "disk": images["overhead_bytes"] < MOST_OVERHEAD_BYTES,
        "time": images["last_tenth_s"] <= MOST_GROWTH * images["first_tenth_s"],
    }
    figures = {"base_mb": (folder / "base.tar").stat().st_size // 10**6, "times": times, "times_dockers": ratios}
    print(json.dumps(figures | {f"{count}_images": images, "met": met, "load": round(os.getloadavg()[0], 1)}, indent=2))
    return all(met.values())


if __name__ == "__main__":
    if not os.environ.get("DOCKER_HOST"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        sys.exit(not main(Path(scratch), max(int(sys.argv[1]) if sys.argv[1:] else 200, 10)))
