"""A sample's start on a cluster, beside the same on this machine, in one run.

    sudo -E .venv/bin/python benchmarks/cluster.py [--rounds N]

It needs `stockade setup`, micromamba and the tests' tools. The cluster is the tests' own, so its control plane, both
nodes and the cells share this machine's processors. Each node has the image. A sample's life is as in cells.py, from
real `inspect eval` commands. Exits 1 if the target is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from unittest import mock

import anyio
from cells import COMPOSE, LIFE, evaluate
from cells_task import CALLS

import stockade
from stockade.spec.home import Home

sys.path.append(str(Path(__file__).parents[1]))
from tests.cluster.kubernetes import running_cluster

LOCAL, CLUSTER = "Local", "Cluster"
START, OPENING, FIRST = "A cell's start", "Opening a run", "The first cell's start on a further node"
MOST_MORE_S = 2


async def starts(count, times):
    """The cells stay, so that the scheduler turns to the other node."""
    began = time.perf_counter()
    async with stockade.open_run({"isolation": "gvisor"}) as run, AsyncExitStack() as cells:
        times["gvisor", OPENING].append(time.perf_counter() - began)
        hosts = {run._home}
        for _ in range(count):
            began = time.perf_counter()
            cell = await cells.enter_async_context(run.cell())
            times["gvisor", START if cell._home in hosts else FIRST].append(time.perf_counter() - began)
            hosts.add(cell._home)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="evaluations for each place")
    parser.add_argument("--lives", type=int, default=8, help="samples that are timed in each")
    parser.add_argument("--repeats", type=int, default=20, help="of each call, in each")
    options = parser.parse_args()
    times = {place: defaultdict(list) for place in (LOCAL, CLUSTER)}
    with tempfile.TemporaryDirectory() as name, running_cluster(Home.from_environment()) as cluster:
        (folder := Path(name)).joinpath("compose.yaml").write_text(COMPOSE)
        for _ in range(options.rounds):
            for place, variables in ((LOCAL, {}), (CLUSTER, cluster.variables(folder / "state"))):
                with mock.patch.dict(os.environ, variables):
                    evaluate("gvisor", folder, options, times[place])
                    anyio.run(starts, options.lives, times[place])
    ms = {key: {call: 1000 * statistics.median(each) for (_, call), each in times[key].items()} for key in times}
    print(f"| Median | {LOCAL} | {CLUSTER} |\n|---|---|---|")
    for call in (OPENING, START, FIRST, LIFE, *CALLS):
        print(f"| {call} | " + " | ".join(f"{row[call]:,.1f} ms" if call in row else "" for row in ms.values()) + " |")
    more_s = {call: (ms[CLUSTER][call] - ms[LOCAL][START]) / 1000 for call in (START, FIRST)}
    print(f"\nA cell starts {more_s[START]:.2f} s later than locally (target {MOST_MORE_S}).")
    print(f"The first on a further node starts {more_s[FIRST]:.2f} s later.")
    return max(more_s.values()) <= MOST_MORE_S


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
