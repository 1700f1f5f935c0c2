"""One client drives 1,000 live cells on 50 nodes.

    sudo -E .venv/bin/python benchmarks/many_cells.py [--cells N] [--nodes N]

It needs `stockade setup`, micromamba and the tests' tools. The client, the chart, the API server, the scheduler and the
controllers are real. The nodes have no kubelet, their wardens are those of simulated_wardens.py, and a small relay
stands in for each `kubectl exec`. Cells are added in four equal steps, and all stay alive. The first step also meets
every node, so the last is compared with the second. Exits 1 if a cell costs the client much more by then.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import anyio

import stockade
from stockade.client.cluster.kubernetes import Api, Object
from stockade.client.launcher import listening
from stockade.evidence.verify import verify
from stockade.spec.home import Home

sys.path.append(str(Path(__file__).parents[1]))
from tests.cluster.kubernetes import NAMESPACE, control_plane
from tests.wardens import lend_tools

STEPS, MOST_GROWTH, IDLE_S = 4, 1.5, 5
RELAY = """
import os, select, socket, sys
warden = socket.socket(socket.AF_UNIX)
warden.connect(f"{sys.argv[1]}/{sys.argv[sys.argv.index('--') - 1]}/warden.sock")
onward = {0: warden.fileno(), warden.fileno(): 1}
while data := os.read(ready := select.select(onward, [], [])[0][0], 1 << 16):
    while data:
        data = data[os.write(onward[ready], data) :]
"""


@contextlib.contextmanager
def simulated_nodes(cluster, count, images):
    admin, room = Api("admin"), {"cpu": "64", "memory": "256Gi", "pods": "110"}
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    for name in (f"node-{number:03}" for number in range(count)):
        node = {
            "metadata": {"name": name, "labels": {"stockade/cells": "true"}},
            "status": {"allocatable": room} | ready,
        }
        admin.call_now("POST", "/api/v1/nodes", Object, node)
        admin.call_now("PATCH", f"/api/v1/nodes/{name}", Object, {"spec": {"taints": None}})

    def doors():
        return [pod["metadata"]["name"] for pod in cluster.listed("pods") if pod["spec"].get("nodeName")]

    cluster.wait_for("a door on each node", lambda: len(doors()) == count)
    homes = [Home(cluster.folder / door) for door in doors()]
    for home in homes:
        status = f"/api/v1/namespaces/{NAMESPACE}/pods/{home.path.name}/status"
        admin.call_now("PATCH", status, Object, {"status": ready})
        lend_tools(home)
        shutil.copytree(images, home.images, copy_function=os.link)
    (relay := cluster.folder / "relay.py").write_text(RELAY)
    kubectl = cluster.folder / "bin/kubectl"
    standing_in = f'[ "$3" != exec ] || exec {sys.executable} -S {relay} {cluster.folder} "$@"\n'
    kubectl.write_text(kubectl.read_text().replace("\n", f"\n{standing_in}", 1))
    argv = ["setpriv", "--pdeathsig", "KILL", sys.executable, Path(__file__).with_name("simulated_wardens.py")]
    with subprocess.Popen([*argv, *(home.path for home in homes)]) as wardens:
        try:
            cluster.wait_for("the wardens", lambda: all(map(listening, homes)))
            yield
        finally:
            wardens.kill()


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


async def on_all(work, items):
    """The seconds that it takes, and those of this process's processor time."""
    began, used = time.perf_counter(), time.process_time()
    async with anyio.create_task_group() as group:
        for item in items:
            group.start_soon(work, item)
    return time.perf_counter() - began, time.process_time() - used


async def drive(count, nodes):
    cells, rows, step = {}, [], count // STEPS
    policy = {"isolation": "gvisor", "budgets": {"run": {"cells": count, "disk": count * (4 << 30)}}}
    async with stockade.open_run(policy) as run:

        async def start(number):
            opened = run.cell(sample=str(number))
            cells[await opened.__aenter__()] = opened

        async def command(cell):
            assert (await cell.exec(["echo", cell.id])).stdout == cell.id.encode()

        print("| Live cells | Client's memory | Starting them | Its CPU for that | A command in each | Idle |")
        print("|---" * 6 + "|")
        for _ in range(STEPS):
            start_s, start_cpu_s = await on_all(start, range(len(cells), len(cells) + step))
            command_s, command_cpu_s = await on_all(command, list(cells))
            _, idle_cpu_s = await on_all(anyio.sleep, [IDLE_S])
            rows.append((resident_mb(), start_cpu_s, command_cpu_s / len(cells)))
            times = f"{start_s:.1f} s | {start_cpu_s:.1f} s | {command_s:.2f} s | {idle_cpu_s / IDLE_S:.0%} of a core"
            print(f"| {len(cells):,} | {resident_mb():.0f} MB | {times} |", flush=True)
        closing_s, _ = await on_all(lambda opened: opened.__aexit__(None, None, None), cells.values())
    spread, chains = Counter(cell.summary["host"] for cell in cells), {cell.summary["evidence"] for cell in cells}
    assert len(spread) == len(chains) == nodes and {verify(Path(folder)).state for folder in chains} == {"whole"}
    print(f"\nEach node had {min(spread.values())} to {max(spread.values())} cells, and all {nodes} chains are whole.")
    print(f"Closing every cell took {closing_s:.1f} s.")
    memory, starting, commanding = zip(*rows, strict=True)
    print(f"Each cell after the first {step} added {(memory[-1] - memory[0]) * 1000 / (len(cells) - step):.0f} kB.")
    growth = {"a start": starting[-1] / starting[1], "a command": commanding[-1] / commanding[1]}
    growth["memory"] = (memory[-1] - memory[-2]) / max(memory[1] - memory[0], 1)
    print("For each cell, against the second step: " + ", ".join(f"{key} {by:.2f}" for key, by in growth.items()) + ".")
    return max(growth.values()) <= MOST_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1000)
    parser.add_argument("--nodes", type=int, default=50)
    options, images = parser.parse_args(), Home.from_environment().images
    with control_plane(controllers="*,-node-lifecycle-controller") as cluster:
        os.environ.update(cluster.variables(cluster.folder / "state"))
        with simulated_nodes(cluster, options.nodes, images):
            met = anyio.run(drive, options.cells, options.nodes)
            cluster.wait_for("the last seat's end", lambda: not cluster.leftovers())
    return met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
