"""The gateway beside a direct connection to the same server, and its share of a cell's start. Run it as root.

The server and resolver are the tests' own, in namespaces with no link to this machine's. The client is the host's curl
or Python in both cases, so the difference is the gateway alone. The default image must be stocked.
"""

import contextlib
import json
import os
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
import dns.message
import dns.query

sys.path.insert(0, str(Path(__file__).parent.parent))

import stockade
from stockade.cell.network.gateway import attach
from stockade.engine.linux import in_network, new_network
from tests.gateway import talk
from tests.gateway.world import PUBLIC, World

NAME = "files.example.test"
INTERCEPTED = "other.example.test"
MEBIBYTES = 400


def timed(function):
    began = time.perf_counter()
    function()
    return (time.perf_counter() - began) * 1000


def download(world, cell, scheme, name):
    request = ["curl", "-sSf", "-o/dev/null", "-w%{speed_download}", f"{scheme}://{name}/mebibytes/{MEBIBYTES}"]
    direct = [*request, "--cacert", world.servers.authority_file, "--connect-to", f"::{PUBLIC}:"]
    through = request if name == INTERCEPTED else [*request, "--cacert", world.servers.authority_file]
    pairs = [
        (in_network(world.host, lambda: subprocess.check_output(direct)), cell.run(*through).stdout) for _ in range(3)
    ]
    base, ours = (statistics.median(float(speed) / 1e6 for speed in side) for side in zip(*pairs, strict=True))
    return {"direct_mb_s": round(base), "gateway_mb_s": round(ours), "met": ours >= min(base / 2, 200)}


def new_connection(world, cell, port):
    """From the lookup to the first byte of the answer."""
    context = ssl.create_default_context(cafile=world.servers.authority_file)

    def fetch(address):
        with socket.create_connection((address, port)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream = context.wrap_socket(connection, server_hostname=NAME) if port == 443 else connection
            with stream:
                stream.sendall(f"GET / HTTP/1.1\r\nHost: {NAME}\r\n\r\n".encode())
                assert stream.recv(12) == b"HTTP/1.1 200"

    def through():
        query = dns.message.make_query(NAME, "A")
        return timed(lambda: fetch(dns.query.udp(query, talk.RESOLVER, 10).answer[0][0].address))

    pairs = [(world.call(timed, lambda: fetch(NAME)), cell.inside(through)) for _ in range(200)]
    base, ours = map(statistics.median, zip(*pairs, strict=True))
    return {"direct_ms": round(base, 2), "gateway_ms": round(ours, 2), "met": ours - base <= 5}


async def attaching(world, run):
    """All that the gateway does while a cell starts. The engine starts meanwhile, so this is an upper bound."""
    async with world.ledger.allocation("a benchmark") as allocation, contextlib.AsyncExitStack() as stack:
        outer = new_network()
        stack.callback(os.close, outer)
        began = time.perf_counter()
        await stack.enter_async_context(attach(allocation, outer, run, observe=print))
        return (time.perf_counter() - began) * 1000


async def cell_starts():
    times = []
    async with stockade.open_run({"isolation": "gvisor"}) as run:
        for _ in range(12):
            began = time.perf_counter()
            async with run.cell():
                times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times[1:])


def proportional_mib(cell):
    rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in cell.allocation.cgroup.pids()]
    return round(sum(int(text.partition("Pss:")[2].split()[0]) for text in rollups) / 1024, 1)


def main():
    results = {}
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, contextlib.closing(World(Path(folder))) as world:
        intercepted = {"to": f"{INTERCEPTED}:443", "ca_file": str(world.servers.authority_file)}
        egress = {"allow": [f"{NAME}:80", f"{NAME}:443", intercepted], "limits": {"requests_per_second": 10_000}}
        run = world.run_state(egress=egress)
        for label, state in (("nothing_allowed", world.run_state()), ("allow_list", run)):
            firsts = []
            for _ in range(5):
                with world.cell(state) as cell:
                    firsts.append(timed(lambda cell=cell: talk.ask(cell, NAME)))
                    memory = proportional_mib(cell)
            results[label] = {"first_answer_ms": round(statistics.median(firsts)), "memory_mib": memory}
        with world.cell(run) as cell:
            results["download_http"] = download(world, cell, "http", NAME)
            results["download_tls"] = download(world, cell, "https", NAME)
            results["download_intercepted"] = download(world, cell, "https", INTERCEPTED)
            results["connection_http"] = new_connection(world, cell, 80)
            results["connection_tls"] = new_connection(world, cell, 443)
        added = statistics.median(world.wait(attaching(world, run)) for _ in range(15))
    start = anyio.run(cell_starts)
    results["start"] = {"cell_ms": round(start), "gateway_ms": round(added, 1), "met": added <= 0.2 * (start - added)}
    print(json.dumps(results, indent=2))
    sys.exit(0 if all(result.get("met", True) for result in results.values()) else 1)


if __name__ == "__main__":
    main()
