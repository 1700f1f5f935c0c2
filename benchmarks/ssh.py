"""A command over SSH, beside the same command on this machine and under local Docker, in one run.

    sudo -E .venv/bin/python benchmarks/ssh.py [--rounds N]

It needs what benchmarks/cells.py needs, and the tests' tools. The host is this machine's own warden, behind a real sshd
in a network namespace, so `ssh`, sshd and the cells share its processors. The long link adds 50 ms to each round trip.
A link's round trip is the time of the warden's emptiest request over it. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import anyio
from cells import COMPOSE, LIFE, evaluate, give_docker_the_image, timed
from cells_task import CALLS
from scipy import stats

import stockade
from stockade.client.warden import ask
from stockade.spec.home import Home
from stockade.wire.host import Ping

sys.path.append(str(Path(__file__).parents[1]))
from tests.remote.sshd import DELAYED_PORT, ROUND_TRIP_S, running_sshd

COMMAND, PAUSED, EMPTY = "A command", "A command after a pause", "The emptiest request"
DOCKER, LOCAL, NEAR, FAR = "Docker", "Local", "SSH", "SSH, 50 ms away"
FASTER_THAN_DOCKER, TURNS = 3, 150


async def in_turn(variables, times):
    """A cell in each place, which take turns. The long link gives every process a pause, so each call gets one."""
    async with contextlib.AsyncExitStack() as stack:
        cells = {}
        for place in (LOCAL, NEAR, FAR):
            with mock.patch.dict(os.environ, variables[place]):
                run = await stack.enter_async_context(stockade.open_run({"isolation": "gvisor"}))
                cells[place] = await stack.enter_async_context(run.cell())
        for _, (place, cell) in itertools.product(range(TURNS), cells.items()):
            await anyio.sleep(ROUND_TRIP_S)
            with timed(times[place]["gvisor", PAUSED]):
                await cell.exec(["true"])
            await anyio.sleep(ROUND_TRIP_S)
            with timed(times[place]["gvisor", EMPTY]):
                await ask(Ping(), home=cell._home)


def measure(folder, options):
    times = {place: defaultdict(list) for place in (DOCKER, LOCAL, NEAR, FAR)}
    with running_sshd(Home.from_environment()) as sshd:
        near = sshd.variables(folder / "state")
        variables = {DOCKER: {}, LOCAL: {}, NEAR: near, FAR: near | {"STOCKADE_HOST": f"{sshd.url}:{DELAYED_PORT}"}}
        for _ in range(options.rounds):
            for place, taken in times.items():
                with mock.patch.dict(os.environ, variables[place]):
                    evaluate("docker" if place == DOCKER else "gvisor", folder, options, taken)
        with mock.patch.dict(os.environ, XDG_STATE_HOME=near["XDG_STATE_HOME"]):
            anyio.run(in_turn, variables, times)
    return times


def medians_ms(times):
    return {
        (place, call): 1000 * statistics.median(each)
        for place, taken in times.items()
        for (_, call), each in taken.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="evaluations for each place")
    parser.add_argument("--lives", type=int, default=3, help="samples that are timed in each")
    parser.add_argument("--repeats", type=int, default=20, help="of each call, in each")
    options = parser.parse_args()
    give_docker_the_image()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compose.yaml").write_text(COMPOSE)
        ms = medians_ms(times := measure(Path(folder), options))
    places = (DOCKER, LOCAL, NEAR, FAR)
    print("| Median | " + " | ".join(places) + " |\n" + "|---" * (1 + len(places)) + "|")
    for call in (*CALLS, LIFE, PAUSED, EMPTY):
        row = [f"{ms[place, call]:,.1f} ms" if (place, call) in ms else "" for place in places]
        print(f"| {call} | " + " | ".join(row) + " |")
    faster = ms[DOCKER, COMMAND] / ms[NEAR, COMMAND]
    # Counted on the long link, where a second trip could not hide in the noise.
    turns = zip(times[FAR]["gvisor", PAUSED], times[LOCAL]["gvisor", PAUSED], strict=True)
    more = [1000 * (far - local) / ms[FAR, EMPTY] for far, local in turns]
    trips, (low, high) = statistics.median(more), stats.quantile_test(more).confidence_interval()
    print(f"\nA command over SSH is {faster:.1f} times faster than local Docker (target {FASTER_THAN_DOCKER}).")
    print(f"On the long link it takes {trips:.2f} round trips more than locally (target 1).")
    print(f"The 95% interval of that median is {low:.2f} to {high:.2f}.")
    return faster >= FASTER_THAN_DOCKER and trips <= 1


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
