"""`stockade forward`, as a user runs it."""

import contextlib
import os
import socket
import subprocess
import sys
import threading

import pytest

import stockade
from stockade.evidence.folder import read_events
from stockade.spec.cell.cell import DEFAULT_IMAGE, Attachment, CellSpec, Network, Service
from tests.core.cells import STOCKADE, output, policy_for, sh

pytestmark = pytest.mark.anyio

# It echoes, and answers the end of its input with one more word.
ECHO = """
import socket, socketserver, sys
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while chunk := self.request.recv(65536):
            self.request.sendall(chunk)
        self.request.sendall(b"end")
server = socketserver.ThreadingTCPServer((socket.gethostbyname(sys.argv[1]), 7000), Echo)
open("/tmp/up", "w")
server.serve_forever()
"""
UP = {"test": ("test", "-e", "/tmp/up"), "interval_s": 1, "retries": 120}


def echoing(name, address, *networks):
    command, attached = ("python3", "-c", ECHO, address), tuple(Attachment(network=each) for each in networks)
    return Service(name=name, image=DEFAULT_IMAGE, command=command, healthcheck=UP, networks=attached)


@contextlib.contextmanager
def forwarding(cell, target):
    command = [*STOCKADE, "forward", cell.id, target]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            address, _, port = process.stdout.readline().split()[1].partition(":")
            assert (address, "browser" in process.stderr.readline()) == ("127.0.0.1", True)
            yield process, int(port)
        finally:
            process.terminate()


def exchange(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=300) as connection:
        sending = threading.Thread(target=lambda: (connection.sendall(data), connection.shutdown(socket.SHUT_WR)))
        sending.start()
        answer = connection.makefile("rb").read()
        sending.join()
        return answer


async def test_a_port_is_reached_by_its_owner_alone_and_on_the_record(isolation):
    services = echoing("victim", "victim", "inner"), echoing("lone", "localhost")
    spec, data = CellSpec(services=services, networks={"inner": Network(internal=True)}), os.urandom(5 << 20)
    async with stockade.open_run(policy_for(isolation, budgets={"commands": 3})) as run:
        with contextlib.ExitStack() as stack:
            async with run._cell(spec) as cell:
                process, port = stack.enter_context(forwarding(cell, "victim:7000"))
                assert exchange(port, data) == data + b"end"

                with socket.create_connection(("127.0.0.1", port), timeout=300) as held:
                    held.sendall(b"?")
                    assert held.recv(1) == b"?"
                    assert exchange(port, b"") == b"end"
                    # The cell has gained no link, and the port on the user's loopback is not on its own.
                    assert await output(cell, "tail -n +3 /proc/net/dev | wc -l") == "2"
                    assert b"refused" in (await cell.exec(["bash", "-c", f": </dev/tcp/127.0.0.1/{port}"])).stderr

                other = f"import os, socket; os.setuid(64123); s = socket.socket(); s.connect(('127.0.0.1', {port}))"
                subprocess.run([sys.executable, "-c", f"{other}; assert not s.recv(1)"], check=True, timeout=60)
                assert "not one of your own" in process.stderr.readline()

                with forwarding(cell, "lone:7000") as (_, port):
                    assert exchange(port, b"a") == b"aend"
                with forwarding(cell, "lone:7001") as (closed, port), socket.create_connection(("127.0.0.1", port)):
                    assert "port 7001 of `lone`: Connection refused" in closed.stderr.readline()
                assert (await sh(cell, "true")).returncode == 0  # no connection counted as a command
            assert (process.wait(60), process.stderr.read()) == (0, f"stockade: Cell {cell.id} has ended.\n")
    events = [event for event in read_events(run.evidence) if event.kind.startswith("forward.")]
    assert [event.kind for event in events[:3]] == ["forward.open", "forward.connect", "forward.close"]
    assert events[0].fields == {"service": "victim", "port": 7000, "uid": 0, "pid": process.pid}
    assert (events[2].fields["bytes_in"], events[2].fields["bytes_out"]) == (len(data), len(data) + 3)
    assert sum(event.kind == "forward.connect" for event in events) == 5


@pytest.mark.parametrize(
    ("target", "said"), [("victim", "not a service and a port"), ("a:70000", "65535"), ("a:80", "no live cell")]
)
def test_bad_input_is_refused_plainly(home, target, said):
    done = subprocess.run([*STOCKADE, "forward", "nosuch", target], capture_output=True, text=True)
    assert (done.returncode, done.stdout, said in done.stderr, "Traceback" in done.stderr) == (2, "", True, False)
