"""Times an import, a build, and the look-ups that every sample pays, beside Docker if DOCKER_HOST names a daemon.

Run it as root, with a tar of a root file system: `python benchmarks/images.py ROOT.tar`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio

from stockade.client.warden import ask
from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.pull import ensure_image, import_image
from stockade.wire.host import Ping
from stockade.wire.images import RemoveImage

NAME = f"stockade-benchmark-{os.getpid()}"
DOCKERFILE = f"FROM {NAME}\nCOPY . /app\nRUN useradd runner\n"


async def seconds(job, times: int = 1) -> float:
    taken = []
    for _ in range(times):
        began = time.perf_counter()
        await job()
        taken.append(time.perf_counter() - began)
    return round(statistics.median(taken), 4)


def docker(*words):
    return lambda: anyio.run_process(["docker", *words], env=os.environ | {"DOCKER_BUILDKIT": "0"})


async def main(archive: Path, context: Path) -> None:
    (context / "Dockerfile").write_text(DOCKERFILE)
    for number in range(100):
        (context / f"file-{number}").write_bytes(os.urandom(10_000))
    await ask(Ping())
    figures = {"archive_mib": archive.stat().st_size >> 20}
    figures["stockade"] = {
        "import_s": await seconds(lambda: import_image(NAME, archive)),
        "build_s": await seconds(lambda: build_image(context)),
        "stored_image_s": await seconds(lambda: ensure_image(NAME), 50),
        "cached_build_s": await seconds(lambda: build_image(context), 50),
    }
    for reference in (await build_image(context), NAME):
        await ask(RemoveImage(reference=reference))
    if os.environ.get("DOCKER_HOST"):
        build = docker("build", "--network=none", "--tag", f"{NAME}-built", str(context))
        figures["docker"] = {
            "import_s": await seconds(docker("import", str(archive), NAME)),
            "build_s": await seconds(build),
            "stored_image_s": await seconds(docker("image", "inspect", NAME), 5),
            "cached_build_s": await seconds(build, 5),
        }
        subprocess.run(["docker", "rmi", f"{NAME}-built", NAME], check=True, stdout=subprocess.DEVNULL)
    print(json.dumps(figures | {"load": round(os.getloadavg()[0], 1)}, indent=2))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, Path(sys.argv[1]), Path(folder))
