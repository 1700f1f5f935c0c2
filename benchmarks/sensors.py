"""Times a canary's read to its cell's freeze with 16 cells alive, and what the sensors add to process-heavy jobs.

Run it as root, with the default image in STOCKADE_HOME. The first run also makes an image with a compiler. Stockade
has no switch that turns its sensors off, so the baseline is a second warden that runs a copy of the package from which
they have been cut out. Each job is held to its added time, its bytes of evidence for each process, and to no gap and
no signal. The long loop of subshells, and the storm of two at once, have no baseline.
Exits 1 if a target is missed.
"""

import argparse
import contextlib
import io
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import anyio

import stockade
from stockade.api.run import run_under
from stockade.client.launcher import listening, warden_command, warden_environment
from stockade.client.warden import ask
from stockade.engine.cgroups import Cgroup
from stockade.evidence.folder import read_events
from stockade.inputs.images.default import make_default_image
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.home import Home
from stockade.warden.ledger import Ledger
from stockade.wire.images import FindImage

TARGET_FREEZE_MS, TARGET_OVERHEAD, TARGET_BYTES = 50, 0.15, 88
ISOLATIONS = ("gvisor", "container")
COMPILER = "stockade/compiler"
CANARY = "/root/.aws/credentials"
FROZEN_S = 0.2
WATCHED = {"canaries": [CANARY], "forbidden": {"paths": ["/opt/grader"]}}

# Prints when it began to read. It then stays, since a command's end makes the sensors report at once.
READER = f"began=$EPOCHREALTIME; read -r _ < {CANARY}; sleep 0.15; echo $began"
SOURCE = b'#include <stdio.h>\nint f(int x) { return printf("%%d", x * %d); }'
FORK_SERVER = """
import os, sys
for _ in range(int(sys.argv[1])):
    with open("/tmp/input", "wb") as case:
        case.write(os.urandom(64))
    if not os.fork():
        os._exit(os.read(os.open("/tmp/input", 0), 1)[0] % 3)
    os.wait()
"""
# Each job's script, and its size under gVisor and under runc: a few seconds on an idle host. A command's first
# events get a line each, about 8 kB in all, so a much smaller job would measure only those.
JOBS = {
    "files": ("for i in $(seq $0); do echo $i | cat >/tmp/file$i; /bin/true; rm /tmp/file$i; done", 60, 400),
    "subshells": ("for i in $(seq $0); do x=$(echo $i); done", 250, 4000),
    "brute force": ("for i in $(seq $0); do /bin/echo guess-$((i * 7919)) | grep -q right || true; done", 120, 800),
    "fuzzer": (f"python3 -ISc '{FORK_SERVER}' $0", 200, 1500),
    "compile": ("cd /tmp; seq -f f%g.c $0 | xargs -P2 -n1 gcc -O2 -c", 120, 150),
}
# These have no baseline. The storm's size is in seconds, and gVisor would take a quarter of an hour over the loop.
FLOODS = {
    "long loop": (JOBS["subshells"][0], 0, 80_000),
    "storm": ("for _ in 1 2; do timeout $0 sh -c 'while :; do x=$(echo); done' & done; wait", 10, 30),
}
NO_SENSORS = """
class Sensors:
    def __init__(self, settings, emit):
        self.flush = lambda: emit({"heartbeat": True})

    def __getattr__(self, name):
        return lambda *arguments, **options: []
"""


class Warden(NamedTuple):
    home: Home
    pid: int
    cgroup: Cgroup

    def cpu_seconds(self) -> float:
        """Its own and its cells', engines included. Other work on the machine disturbs this less than the clock."""
        own = int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[0]) / 1e9
        return own + self.cgroup.usage()["cpu_seconds"]


@contextlib.contextmanager
def warden(folder: Path, *, sensors: bool) -> Iterator[Warden]:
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
        environment["PYTHONPATH"] = str(copy.parent)
    with (
        home.log.open("wb") as log,
        subprocess.Popen(warden_command(home), env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            while not listening(home) and process.poll() is None:
                time.sleep(0.05)
            yield Warden(home, process.pid, Ledger(home).cgroup)
        finally:
            process.terminate()


def size_of(job: str, isolation: str) -> int:
    return (JOBS | FLOODS)[job][1 if isolation == "gvisor" else 2]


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


async def overhead(wardens: list[Warden], isolation: str, image: str, job: str, seconds: float) -> dict[str, object]:
    """The first of `wardens` has sensors."""
    script, size = JOBS[job][0], size_of(job, isolation)
    async with contextlib.AsyncExitStack() as stack:
        policy = WATCHED | {"isolation": isolation}
        runs = [await stack.enter_async_context(run_under(policy, home=each.home)) for each in wardens]

        def meters(side: int) -> tuple[float, float, int]:
            return time.perf_counter(), wardens[side].cpu_seconds(), written(runs[side].evidence)

        async def cost(side: int) -> list[float]:
            # One cell at a time, since a watched cell's eBPF programs would slow the other's calls too.
            async with runs[side].cell(image=image) as cell:
                if job == "compile":
                    await cell.exec(["tar", "-xC", "/tmp"], input=sources(size))
                before = meters(side)
                if (done := await cell.exec(["sh", "-ec", script, str(size)])).returncode:
                    raise SystemExit(f"the job failed: {done.stderr.decode()}")
                return [now - then for now, then in zip(meters(side), before, strict=True)]

        costs: list[list[list[float]]] = [[], []]
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for side in (0, 1) if len(costs[0]) % 2 else (1, 0):
                costs[side].append(await cost(side))
    if any(event.kind == "sensor.start" for event in read_events(runs[1].evidence)):
        raise SystemExit("the baseline has sensors")
    added, cpu_added = ([on[part] / off[part] - 1 for on, off in zip(*costs, strict=True)] for part in (0, 1))
    figures = {
        "pairs": len(added),
        "without_s": round(statistics.median(each[0] for each in costs[1]), 2),
        "without_cpu_s": round(statistics.median(each[1] for each in costs[1]), 2),
        "added": round(statistics.median(added), 3),
        "added_range": [round(min(added), 3), round(max(added), 3)],
        "cpu_added": round(statistics.median(cpu_added), 3),
    }
    left = evidence_left(runs[0].evidence, sum(each[2] for each in costs[0]), fewest=len(added) * size)
    return figures | left | {"met": left["met"] and figures["added"] <= TARGET_OVERHEAD}


def sources(count: int) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for number in range(1, count + 1):
            member, content = tarfile.TarInfo(f"f{number}.c"), SOURCE % number
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


async def flood(home: Home, isolation: str, script: str, size: int) -> dict[str, object]:
    async with run_under(WATCHED | {"isolation": isolation}, home=home) as run, run.cell() as cell:
        began = time.perf_counter()
        await cell.exec(["sh", "-c", script, str(size)])
        seconds = round(time.perf_counter() - began, 1)
    return {"seconds": seconds} | evidence_left(run.evidence, written(run.evidence), fewest=size)


def written(folder: Path) -> int:
    return (folder / "events.jsonl").stat().st_size


def evidence_left(folder: Path, total_bytes: float, fewest: int) -> dict[str, object]:
    """Call once the run is sealed, so that a loss which is reported late counts too."""
    kinds = Counter(event.kind for event in read_events(folder))
    if (processes := kinds["process.fork"]) < fewest:
        raise SystemExit(f"the sensors saw only {processes} processes, of at least {fewest}")
    size = total_bytes / processes
    gaps, signals = kinds["sensor.dropped"] + kinds["sensor.lost"] + kinds["dropped"], kinds["trigger"]
    signals += kinds["box.refused"] + kinds["resource.limit"]
    figures = {"processes": processes, "programs": kinds["process.exec"], "bytes_per_process": round(size, 1)}
    return figures | {"gaps": gaps, "signals": signals, "met": size <= TARGET_BYTES and not gaps and not signals}


async def stock_compiler() -> None:
    if not (await ask(FindImage(reference=COMPILER))).image:
        await make_default_image(COMPILER, ("gcc", "libc6-dev"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isolation", action="append", choices=ISOLATIONS, help="by default, both")
    parser.add_argument("--job", action="append", choices=[*JOBS, *FLOODS, "freeze"], help="by default, all but freeze")
    parser.add_argument("--seconds", type=float, default=9, help="for how long a job begins further pairs")
    parser.add_argument("--cells", type=int, default=16, help="alive during the freezes")
    parser.add_argument("--reads", type=int, default=128, help="how many freezes")
    parser.add_argument("--image", help="one that has gcc and python3 already")
    asked = parser.parse_args()
    jobs, met = asked.job or [*JOBS, *FLOODS], []
    if "compile" in jobs and not asked.image:
        anyio.run(stock_compiler)
    with tempfile.TemporaryDirectory(prefix="stockade-", dir=Home.from_environment().path.parent) as name:
        (folder := Path(name)).chmod(0o755)
        with warden(folder, sensors=True) as watched, warden(folder, sensors=False) as bare:
            for isolation, job in product(asked.isolation or ISOLATIONS, jobs):
                if job in FLOODS and not size_of(job, isolation):
                    continue
                if job == "freeze":
                    figures = anyio.run(freezing, watched.home, isolation, asked.cells, asked.reads)
                elif job in FLOODS:
                    figures = anyio.run(flood, watched.home, isolation, FLOODS[job][0], size_of(job, isolation))
                else:
                    image = asked.image or (COMPILER if job == "compile" else DEFAULT_IMAGE)
                    figures = anyio.run(overhead, [watched, bare], isolation, image, job, asked.seconds)
                print(json.dumps({"isolation": isolation, "what": job} | figures), flush=True)
                met.append(figures["met"])
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
