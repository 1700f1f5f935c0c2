"""Stockade beside Inspect's Docker provider, in one run: commands, files, a sample's life, and 64 cells at once.

    sudo -E .venv/bin/python benchmarks/cells.py [--rounds N] [--no-crowd]

It needs `stockade setup` and a Docker engine (DOCKER_HOST is honoured), to which it gives the default image's files.
Every figure but the crowd's comes from real `inspect eval` commands, which take turns and run one sample at a time.
A sample's life is the time from one sample's solver to the next one's: two model calls, a `bash` call, scoring,
teardown, logging and the next start. Inspect's random sleep before a Docker sample is left out. Exits 1 if a target is
missed.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import anyio
from cells_task import CALLS
from inspect_ai.log import read_eval_log

import stockade
from stockade.client.warden import ask
from stockade.images.store import Store
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.home import Home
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
LIFE, WHOLE = "A sample's whole life", "The whole `inspect eval`, of {} samples"
TARGETS = {
    "gvisor": {"A command": 3, "Write 1 MiB": 4, "Read 1 MiB": 4, LIFE: 5},
    "container": {"A command": 8, LIFE: 5},
}
CROWD, MOST_IDLE_MB, MOST_GROWTH = 64, 100, 1.25


def give_docker_the_image():
    [disk] = Store(Home.from_environment()).resolve(DEFAULT_IMAGE).disks
    made_from = ["docker", "image", "inspect", "--format", "{{.Comment}}", DEFAULT_IMAGE]
    if subprocess.run(made_from, capture_output=True, text=True).stdout.strip() == str(disk):
        return
    script = 'mount -o ro "$0" /mnt && tar -C /mnt -c . | docker import --message "$0" - "$1"'
    subprocess.run(["unshare", "--mount", "sh", "-c", script, disk, DEFAULT_IMAGE], check=True, capture_output=True)


@contextlib.contextmanager
def timed(times):
    began = time.perf_counter()
    yield
    times.append(time.perf_counter() - began)


def evaluate(name, folder, options, times):
    """One real `inspect eval`, whose times are added to `times`."""
    logs, policy = tempfile.mkdtemp(dir=folder), folder / "policy.yaml"
    policy.write_text("{}" if name == "docker" else f"isolation: {name}")
    command = [Path(sys.executable).with_name("inspect"), "eval", "cells_task.py", "--model", "mockllm/model"]
    command += ["--sandbox", "docker" if name == "docker" else "stockade", "--max-samples", "1", "--display", "none"]
    command += ["--log-dir", logs, f"-Tcompose={folder / 'compose.yaml'}"]
    command += [f"-Tlives={options.lives}", f"-Trepeats={options.repeats}"]
    environment = os.environ | {"STOCKADE_POLICY": str(policy)}
    with timed(times[name, WHOLE]):
        done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    logged = [read_eval_log(file) for file in Path(logs).glob("*.eval")]
    if done.returncode or [log.status for log in logged] != ["success"]:
        sys.exit(f"The evaluation under {name} failed:\n{done.stderr}{[log.error for log in logged]}")
    samples = logged[0].samples
    for sample in samples:
        assert sample.scores["exact"].value == "C", sample.messages
        assert sample.metadata.get("stockade", {}).get("isolation", "docker") == name
    for call in CALLS:
        times[name, call] += samples[0].metadata[call]
    reached = sorted(sample.metadata["reached_at"] for sample in samples[1:])
    assert reached[0] > samples[0].metadata["reached_at"]
    times[name, LIFE] += [later - earlier for earlier, later in itertools.pairwise(reached)]


def beside_docker(folder, options):
    times = defaultdict(list)
    for _ in range(options.rounds):
        for name in ("docker", *TARGETS):
            evaluate(name, folder, options, times)
            print(f"{name}: {times[name, WHOLE][-1]:.0f} s", file=sys.stderr)
    met = True
    print("| Median | Docker |" + "".join(f" `{name}` | Times faster (target) |" for name in TARGETS))
    print("|---" * (2 + 2 * len(TARGETS)) + "|")
    for call in (*CALLS, LIFE, WHOLE):
        docker = statistics.median(times["docker", call])
        row = [call.format(options.lives + 2), f"{docker * 1000:,.0f} ms"]
        for name, targets in TARGETS.items():
            ours = statistics.median(times[name, call])
            row += [f"{ours * 1000:,.1f} ms", f"{docker / ours:.1f}" + f" ({targets.get(call)})" * (call in targets)]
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="evaluations for each sandbox")
    parser.add_argument("--lives", type=int, default=4, help="samples that are timed in each")
    parser.add_argument("--repeats", type=int, default=10, help="of each call, in each")
    parser.add_argument("--no-crowd", action="store_true")
    options = parser.parse_args()
    give_docker_the_image()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compose.yaml").write_text(COMPOSE)
        met = beside_docker(Path(folder), options)
    return met & (options.no_crowd or anyio.run(crowd))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
