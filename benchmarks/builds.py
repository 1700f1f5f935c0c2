"""Builds beside Docker's BuildKit in one run: their times, their results, and the disk that many on one base take.

Run it as root, on a home that nothing else is using: `python benchmarks/builds.py [IMAGES]`. DOCKER_HOST must name a
private daemon whose client has buildx. The base is the default image's files, and no step uses the network. Both
builders are timed as commands, with their daemons running. `gvisor` is the default for steps, and is what is judged.
Exits 1 if a target is missed.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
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

sys.path.append(str(Path(__file__).parents[1]))
from tests.images.docker_meaning import RESULTS, by_docker, by_stockade, known_differences, tiny_tree

BASE = f"stockade-benchmark-{os.getpid()}"
ROUNDS, OWN_BYTES, DOCKERS_IMAGES = 3, 1_000_000, 20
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


def used_bytes(*folders: Path) -> int:
    sizes = subprocess.run(["du", "-csxB1", *folders], capture_output=True, text=True).stdout
    return int(sizes.splitlines()[-1].split()[0])


def beside_docker(folder: Path) -> dict[str, dict[str, float]]:
    """The builders take turns, so that a change in the host's load falls on all."""
    commands: dict[str, list[str | Path]] = {"docker": ["docker", "buildx", "build", f"-t{BASE}:app"]}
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
            for edit, figure in enumerate(("first_s", "rebuild_s", "rebuild_s", "rebuild_s")):
                (context / "Dockerfile").write_text(DOCKERFILE % {"round": f"{BASE}-{context.name}", "edit": edit})
                times[name][figure].append(timed(*command, context))
    return {name: {key: round(statistics.median(each), 3) for key, each in by.items()} for name, by in times.items()}


def differences(folder: Path) -> dict[str, list[str]]:
    """For each Dockerfile, the files and settings in which the two images differ.

    Where Docker has itself changed since this engine, the recorded result of a newer one counts.
    """
    anyio.run(import_image, "tiny", tiny := tiny_tree(folder / "tiny"))
    found, outdated, newer = {}, known_differences(), json.loads(RESULTS.read_text())
    for case, dockers in by_docker(folder / "docker", tiny).items():
        for name, _ in outdated[case].items() & dockers["files"].items():
            dockers["files"][name] = newer[case]["files"][name]
        (context := folder / "ours" / case).mkdir(parents=True)
        ours = by_stockade(case, context, tiny, "gvisor")
        found[case] = sorted({*ours["lacks"]} ^ {*dockers["lacks"]})
        for part in ("files", "settings"):
            found[case] += [key for key in ours[part] | dockers[part] if ours[part].get(key) != dockers[part].get(key)]
    return found


def family(folder: Path, count: int, build: Callable[[Path], object], *kept_in: Path) -> dict[str, float]:
    """Each image has a folder and a Dockerfile of its own, as a benchmark's samples do. Step caches count as disk."""
    before, seconds = used_bytes(*kept_in), []
    for number in range(count):
        (context := folder / f"sample-{number}").mkdir()
        (context / "own").write_bytes(os.urandom(OWN_BYTES))
        (context / "Dockerfile").write_text(f"FROM {BASE}\nCOPY own /\n")
        began = time.perf_counter()
        build(context)
        seconds.append(time.perf_counter() - began)
        shutil.rmtree(context)
    return {
        "images": count,
        "overhead_bytes": (used_bytes(*kept_in) - before) // count - OWN_BYTES,
        "first_tenth_s": round(statistics.median(seconds[: count // 10]), 3),
        "last_tenth_s": round(statistics.median(seconds[-(count // 10) :]), 3),
    }


def families(folder: Path, count: int, caches: Path) -> dict[str, dict[str, float]]:
    def ours(context: Path) -> None:
        anyio.run(lambda: build_image(context, policy=Policy(isolation="gvisor")))

    def dockers(context: Path) -> None:
        timed("docker", "buildx", "build", f"-t{BASE}:{context.name}", context)

    data = Path(subprocess.check_output(["docker", "info", "-f", "{{.DockerRootDir}}"], text=True).strip())
    return {
        "stockade": family(folder, count, ours, Home.from_environment().images, caches),
        "docker": family(folder, DOCKERS_IMAGES, dockers, data),
    }


def main(folder: Path, count: int) -> bool:
    with zstandard.open(installed_tools().tree.image_archive) as packed, (folder / "base.tar").open("wb") as tar:
        shutil.copyfileobj(packed, tar)
    timed("docker", "import", folder / "base.tar", BASE)
    caches = Home.from_environment().path / "build-caches"
    earlier = {image.reference for image in ask_now(ListImages()).images}, set(caches.glob("*/*"))

    def drop_our_caches() -> None:
        for cache in set(caches.glob("*/*")) - earlier[1]:
            shutil.rmtree(cache)

    try:
        anyio.run(import_image, BASE, folder / "base.tar")
        os.sync()  # or writing the bases out would fall on the first builds
        times, differing = beside_docker(folder), differences(folder)
        drop_our_caches()  # or the room that they give up would be taken off the family's
        images = families(folder, count, caches)
    finally:
        tags = subprocess.check_output(["docker", "images", "--format={{.Repository}}:{{.Tag}}", BASE], text=True)
        subprocess.run(["docker", "rmi", *tags.split()], capture_output=True)
        for reference in {image.reference for image in ask_now(ListImages()).images} - earlier[0]:
            ask_now(RemoveImage(reference=reference))
        drop_our_caches()
    ratios = {
        name: {key: round(taken / times["docker"][key], 2) for key, taken in times[name].items()}
        for name in ("gvisor", "container")
    }
    met = {
        "first_build": ratios["gvisor"]["first_s"] <= MOST_FIRST,
        "rebuild": ratios["gvisor"]["rebuild_s"] <= MOST_REBUILD,
        "results": not any(differing.values()),
        "disk": images["stockade"]["overhead_bytes"] < MOST_OVERHEAD_BYTES,
        "time": images["stockade"]["last_tenth_s"] <= MOST_GROWTH * images["stockade"]["first_tenth_s"],
    }
    results = {"dockerfiles": len(differing), "differences": {case: each for case, each in differing.items() if each}}
    results["judged_by_a_newer_docker"] = {case: [*each] for case, each in known_differences().items() if each}
    figures = {"base_mb": (folder / "base.tar").stat().st_size // 10**6, "times": times, "times_dockers": ratios}
    figures |= results | {"on_one_base": images, "met": met, "load": round(os.getloadavg()[0], 1)}
    print(json.dumps(figures, indent=2))
    return all(met.values())


if __name__ == "__main__":
    if not os.environ.get("DOCKER_HOST"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        sys.exit(not main(Path(scratch), max(int(sys.argv[1]) if sys.argv[1:] else 200, 10)))
