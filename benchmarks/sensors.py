"""Times a canary's read to its cell's freeze with 16 cells alive, and what the sensors add to a process-heavy job.

Run it as root, with the default image in STOCKADE_HOME. Stockade has no switch that turns its sensors off, so the
baseline is a second warden that runs a copy of the package from which they have been cut out.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import anyio
from stockade.wire.revision import revision

import stockade
from stockade.api.run import run_under
from stockade.client.launcher import listening, warden_command, warden_environment
from stockade.evidence.folder import read_events
from stockade.spec.home import Home

TARGET_FREEZE_MS, TARGET_OVERHEAD = 50, 0.15
CANARY = "/root/.aws/credentials"
FROZEN_S = 0.2
WATCHED = {"canaries": [CANARY], "forbidden": {"paths": ["/opt/grader"]}}

# Prints when it began to read. It then stays, since a command's end makes the sensors report at once.
READER = f"began=$EPOCHREALTIME; read -r _ < {CANARY}; sleep 0.15; echo $began"
WORKLOAD = "for i in $(seq 100); do echo $i | cat > /tmp/file$i; /bin/true; rm /tmp/file$i; done"  # 400 processes
NO_SENSORS = """
class Sensors:
    def __init__(self, settings, emit):
        self.flush = lambda: emit({"heartbeat": True})

    def __getattr__(self, name):
        return lambda *arguments, **options: []
"""


@contextlib.contextmanager
def warden(folder: Path, *, sensors: bool) -> Iterator[Home]:
    home = Home(folder / ("with" if sensors else "without"))
    home.path.mkdir()
    for kept in ("images", "programs", "guest"):
        if (source := Home.from_environment().path / kept).exists():
            shutil.copytree(source, home.path / kept, copy_function=os.link, symlinks=True)
    home.tools.symlink_to(Home.from_environment().tools)
    environment = warden_environment(home)
    if not sensors:
        copy = shutil.copytree(Path(stockade.__file__).parent, folder / "modules/stockade")
        (copy / "engine/sensors/__init__.py").write_text(NO_SENSORS)
        # The copy speaks the same protocol, though its source differs.
        (copy / "wire/revision.py").write_text(f"def revision():\n    return {revision()!r}\n")
        environment["PYTHONPATH"] = str(copy.parent)
    with (
        home.log.open("wb") as log,
        subprocess.Popen(warden_command(home), env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            while not listening(home) and process.poll() is None:
                time.sleep(0.05)
            yield home
        finally:
            process.terminate()


def spread(values: list[float]) -> dict[str, float]:
    ordered = sorted(values)
    places = {"min": 1 / len(ordered) / 2, "median": 0.5, "p99": 0.99, "max": 1}
    return {name: round(ordered[math.ceil(share * len(ordered)) - 1], 1) for name, share in places.items()}


async def freezing(home: Home, isolation: str, cells: int, reads: int) -> dict[str, object]:
    policy = WATCHED | {"isolation": isolation, "triggers": {"canary_read": "freeze"}}
    policy["response"] = {"freeze_for": FROZEN_S, "after_freeze": "thaw"}
    times: list[tuple[str, float]] = []
    async with run_under(policy, home=home) as run, contextlib.AsyncExitStack() as stack:
        alive = [await stack.enter_async_context(run.cell()) for _ in range(cells)]
        for number in range(reads):
            cell = alive[number % cells]
            times.append((cell.id, float((await cell.exec(["bash", "-c", READER])).stdout)))
    # The warden writes this once the kernel says that every process has stopped.
    held = [event for event in read_events(run.evidence) if event.kind == "cell.held"]
    if [event.cell for event in held] != [cell for cell, _ in times]:
        raise SystemExit(f"{reads} reads led to {len(held)} whole freezes; is the machine overloaded?")
    delays = [event.time_ns / 1e6 - began * 1e3 for event, (_, began) in zip(held, times, strict=True)]
    figures = spread(delays)
    return {"cells": cells, "reads": reads, "ms": figures, "met": figures["p99"] <= TARGET_FREEZE_MS}


async def overhead(watched: Home, bare: Home, isolation: str, rounds: int) -> dict[str, object]:
    policy = WATCHED | {"isolation": isolation}
    seconds: list[list[float]] = [[], []]
    async with (
        run_under(policy, home=watched) as one,
        run_under(policy, home=bare) as other,
        one.cell() as seen,
        other.cell() as unseen,
    ):
        for number in range(rounds + 1):
            for side in (0, 1) if number % 2 else (1, 0):
                began = time.perf_counter()
                if (await (seen, unseen)[side].exec(["sh", "-ec", WORKLOAD])).returncode:
                    raise SystemExit("the workload failed")
                seconds[side].append(time.perf_counter() - began)
    execs = [cell.summary["counts"].get("process.exec", 0) for cell in (seen, unseen)]
    if execs != [302 * (rounds + 1), 0] or seen.summary["gaps"]:
        raise SystemExit(f"the sensors saw {execs} execs, with {seen.summary['gaps']} gaps")
    ratios = sorted(on / off - 1 for on, off in list(zip(*seconds, strict=True))[1:])  # the first round warms caches
    added = statistics.median(ratios)
    return {
        "with_s": round(statistics.median(seconds[0][1:]), 3),
        "without_s": round(statistics.median(seconds[1][1:]), 3),
        "added": round(added, 3),
        "added_quartiles": [round(each, 3) for each in statistics.quantiles(ratios)[::2]],
        "met": added <= TARGET_OVERHEAD,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isolation", choices=["gvisor", "container"], default="gvisor")
    parser.add_argument("--cells", type=int, default=16)
    parser.add_argument("--reads", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="stockade-", dir=Home.from_environment().path.parent) as name:
        (folder := Path(name)).chmod(0o755)
        with warden(folder, sensors=True) as watched, warden(folder, sensors=False) as bare:
            results = {
                "isolation": asked.isolation,
                "read_to_frozen": anyio.run(freezing, watched, asked.isolation, asked.cells, asked.reads),
                "overhead": anyio.run(overhead, watched, bare, asked.isolation, asked.rounds),
            }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
