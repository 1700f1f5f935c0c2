"""A command over SSH, beside the same command on this machine and under local Docker, in one run.

    sudo -E .venv/bin/python benchmarks/ssh.py [--rounds N]

It needs what benchmarks/cells.py needs, and the tests' tools. The host is this machine's own warden, behind a real sshd
in a network namespace, so `ssh`, sshd and the cells share its processors. The long link adds 50 ms to each round trip.
A link's round trip is the time of the warden's emptiest request over it. Exits 1 if a target is missed.
"""

import argparse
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

from stockade.client.warden import ask
from stockade.spec.home import Home
from stockade.wire.host import Ping

sys.path.append(str(Path(__file__).parents[1]))
from tests.remote.sshd import DELAYED_PORT, running_sshd

COMMAND, ROUND_TRIP = "A command", "The link's round trip"
DOCKER, LOCAL, NEAR, FAR = "Docker", "Local", "SSH", "SSH, 50 ms away"
FASTER_THAN_DOCKER = 3


async def ping(times):
    await ask(Ping())
    for _ in range(20):
        await anyio.sleep(0.02)  # as between an agent's commands, every process on the way has gone to sleep
        with timed(times):
            await ask(Ping())


def measure(folder, options):
    times = {place: defaultdict(list) for place in (DOCKER, LOCAL, NEAR, FAR)}
    with running_sshd(Home.from_environment()) as sshd:
        near = sshd.variables(folder / "state")
        variables = {DOCKER: {}, LOCAL: {}, NEAR: near, FAR: near | {"STOCKADE_HOST": f"{sshd.url}:{DELAYED_PORT}"}}
        for _ in range(options.rounds):
            for place, taken in times.items():
                with mock.patch.dict(os.environ, variables[place]):
                    evaluate("docker" if place == DOCKER else "gvisor", folder, options, taken)
                    if place in (NEAR, FAR):
                        anyio.run(ping, taken["gvisor", ROUND_TRIP])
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
        ms = measure(Path(folder), options)
    places = (DOCKER, LOCAL, NEAR, FAR)
    print("| Median | " + " | ".join(places) + " |\n" + "|---" * (1 + len(places)) + "|")
    for call in (ROUND_TRIP, *CALLS, LIFE):
        row = [f"{ms[place, call]:,.1f} ms" if (place, call) in ms else "" for place in places]
        print(f"| {call} | " + " | ".join(row) + " |")
    faster = ms[DOCKER, COMMAND] / ms[NEAR, COMMAND]
    # Counted on the long link, where a second trip could not hide in the noise.
    trips = (ms[FAR, COMMAND] - ms[LOCAL, COMMAND]) / ms[FAR, ROUND_TRIP]
    print(f"\nA command over SSH is {faster:.1f} times faster than local Docker (target {FASTER_THAN_DOCKER}).")
    print(f"On the long link it takes {trips:.2f} round trips more than locally (target 1, to the nearest trip).")
    return faster >= FASTER_THAN_DOCKER and round(trips) <= 1


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
