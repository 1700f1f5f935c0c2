"""Stockade beside Inspect's Docker provider, in one run: commands, files, a sample's life, and 64 cells at once.

    sudo -E .venv/bin/python benchmarks/cells.py [--rounds N] [--no-crowd]

It needs `stockade setup` and a Docker engine (DOCKER_HOST is honoured), to which it gives the default image's files.
Both providers are called through Inspect's interface, turn by turn, and Inspect's random sleep before a sample is not
counted for either. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import anyio

import stockade
from stockade.client.warden import ask
from stockade.harness.adapter import find_provider
from stockade.harness.evaluation import briefed
from stockade.harness.provider import StockadeSandbox
from stockade.images.store import Store
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.home import Home
from stockade.spec.policy.policy import Policy
from stockade.wire.cells import ListCells

COMPOSE = f"""
services:
  default:
    image: {DEFAULT_IMAGE}
    x-local: true
    init: true
    command: tail -f /dev/null
    stop_grace_period: 1s
"""
MIB = os.urandom(1 << 20)
CALLS = {
    "exec": lambda box: box.exec(["true"]),
    "write 1 MiB": lambda box: box.write_file("/root/file", MIB),
    "read 1 MiB": lambda box: box.read_file("/root/file", text=False),
}
LIFE = "start, one exec, teardown"
TARGETS = {"gvisor": {"exec": 3, "write 1 MiB": 4, "read 1 MiB": 4, LIFE: 4}, "container": {"exec": 8}}
CROWD, MOST_IDLE_MB, MOST_GROWTH = 64, 100, 1.25


def give_docker_the_image():
    [disk] = Store(Home.from_environment()).resolve(DEFAULT_IMAGE).disks
    script = 'mount -o ro "$0" /mnt && tar -C /mnt -c . | docker import - "$1"'
    subprocess.run(["unshare", "--mount", "sh", "-c", script, disk, DEFAULT_IMAGE], check=True, capture_output=True)


@contextlib.contextmanager
def timed(times):
    began = time.perf_counter()
    yield
    times.append(time.perf_counter() - began)


@contextlib.asynccontextmanager
async def sample(provider, compose):
    boxes = await provider.sample_init("benchmark", compose, {})
    try:
        yield boxes["default"]
    finally:
        await provider.sample_cleanup("benchmark", compose, boxes, False)


async def one_round(name, compose, times):
    provider = find_provider("docker") if name == "docker" else StockadeSandbox
    with briefed(None if name == "docker" else Policy(isolation=name)):
        await provider.task_init("benchmark", compose)
    try:
        async with sample(provider, compose) as box:
            for call, action in CALLS.items():
                for _ in range(10):
                    with timed(times[name, call]):
                        await action(box)
            assert await box.read_file("/root/file", text=False) == MIB
        for _ in range(3):
            with timed(times[name, LIFE]):
                async with sample(provider, compose) as box:
                    assert (await box.exec(["true"])).success
    finally:
        await provider.task_cleanup("benchmark", compose, True)


async def beside_docker(compose, rounds):
    times = defaultdict(list)
    for _ in range(rounds):
        for name in ("docker", *TARGETS):
            await one_round(name, compose, times)
    met = True
    print("| Median | Docker | " + " | ".join(f"`{name}`" for name in TARGETS) + " |\n|---|---|---|---|")
    for call in (*CALLS, LIFE):
        docker = statistics.median(times["docker", call])
        row = [call, f"{docker * 1000:.0f} ms"]
        for name, targets in TARGETS.items():
            ours = statistics.median(times[name, call])
            target = f"; target {targets[call]}" if call in targets else ""
            row.append(f"{ours * 1000:.1f} ms ({docker / ours:.1f} times faster{target})")
            met &= docker / ours >= targets.get(call, 0)
        print("| " + " | ".join(row) + " |")
    return met


def available_mb():
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024 / 1e6


async def crowd():
    """Memory is the fall in the whole host's available memory, so the kernel's and the warden's shares count too."""
    starts = []
    async with stockade.open_run({"isolation": "gvisor"}) as run, contextlib.AsyncExitStack() as stack:
        async with run.cell():
            pass
        before, cells = available_mb(), []
        for _ in range(CROWD):
            with timed(starts):
                cells.append(await stack.enter_async_context(run.cell()))
        for cell in cells:
            assert (await cell.exec(["true"])).returncode == 0
        await anyio.sleep(3)
        each = (before - available_mb()) / CROWD
        assert len((await ask(ListCells())).cells) == CROWD
    assert all(cell.summary["teardown"]["verified"] for cell in cells)
    first, last = statistics.median(starts[:12]), statistics.median(starts[-12:])
    print(f"\n{CROWD} `gvisor` cells at once: {each:.0f} MB for each idle one (target {MOST_IDLE_MB}).")
    print(f"Median start: {first * 1000:.0f} ms for the first 12, {last * 1000:.0f} ms for the last 12.")
    return each <= MOST_IDLE_MB and last <= first * MOST_GROWTH


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-crowd", action="store_true")
    options = parser.parse_args()
    give_docker_the_image()
    with tempfile.TemporaryDirectory() as folder:
        (compose := Path(folder, "compose.yaml")).write_text(COMPOSE)
        met = await beside_docker(str(compose), options.rounds)
    return met & (options.no_crowd or await crowd())


if __name__ == "__main__":
    sys.exit(0 if anyio.run(main) else 1)
