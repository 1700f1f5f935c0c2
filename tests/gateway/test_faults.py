"""Caps, floods, slow senders, orders from the warden, and a gateway that dies."""

import contextlib
import errno
import os
import random
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest

from stockade.cell.network import gateway_jail as jail
from tests.gateway import talk
from tests.gateway.servers import ECHO_PORT
from tests.gateway.world import PUBLIC, eventually

FILES = "files.example.test"
ALLOW = [f"{FILES}:80", f"{FILES}:443", {"to": f"{FILES}:{ECHO_PORT}", "mode": "raw"}]
GET = b"GET / HTTP/1.1\r\nHost: files.example.test\r\n\r\n"


def echoing(cell):
    connection = talk.connect(cell, FILES, ECHO_PORT)
    connection.sendall(b"ping")
    assert connection.recv(4) == b"ping"
    return connection


def peak_kib(cell):
    return int(Path(f"/proc/{cell.pid()}/status").read_text().partition("VmHWM:")[2].split()[0])


def test_connections_are_capped_and_idle_ones_end(world):
    with world.cell(egress={"allow": ALLOW, "limits": {"connections": 2, "idle": "2s"}}) as cell:
        with echoing(cell) as first, echoing(cell) as second:
            assert talk.exchange(cell, FILES, ECHO_PORT, b"ping") == b""
            cell.saw("net.flow", allowed=False, reason="over the limit on connections")
            assert talk.read_all(first) == talk.read_all(second) == b""
            cell.saw("net.close", reason="idle")
        echoing(cell).close()


def test_the_request_rate_is_capped(world, servers):
    with world.cell(egress={"allow": ALLOW, "limits": {"requests_per_second": 0.01}}) as cell:
        answer = talk.exchange(cell, FILES, 80, GET * 5)
        assert (answer.count(b"HTTP/1.1 200"), answer.count(b"HTTP/1.1 429"), servers.paths) == (1, 1, ["/"])


def test_the_total_of_requests_is_capped(world, servers):
    with world.cell(egress={"allow": ALLOW}, budgets={"requests": 3}) as cell:
        assert talk.exchange(cell, FILES, 80, GET * 5).count(b"HTTP/1.1 200") == len(servers.paths) == 3
        cell.saw("net.budget", budget="requests")
        assert cell.gateway.counters["requests"] == 3


def test_no_byte_past_the_budget_leaves_a_tunnel(world, servers):
    with world.cell(egress={"allow": ALLOW}, budgets={"bytes_out": 1000}) as cell, echoing(cell) as connection:
        connection.sendall(bytes(996))
        eventually(lambda: len(servers.echoed) == 1000)
        connection.sendall(b"!")
        talk.read_all(connection)
        cell.saw("net.budget", budget="bytes_out")
        assert cell.curl("-o/dev/null", "-w%{http_code}", f"http://{FILES}/").stdout == "429"
        assert (len(servers.echoed), servers.connections, cell.gateway.counters["bytes_out"]) == (1000, 1, 1000)


def test_a_wildcard_lookup_is_charged_and_recorded_even_if_it_fails(world, servers):
    first, second = (f"{letter * 60}.wild.example.test" for letter in "xy")
    with world.cell(egress={"allow": ["*.wild.example.test:80"]}, budgets={"bytes_out": 100}) as cell:
        assert "no answer" in cell.curl(f"http://{first}/").stdout
        assert "budget" in cell.curl(f"http://{second}/").stdout
    assert {name for name, _ in servers.queries} == {first}
    assert [fields["host"] for fields in cell.found("net.dns", outside=True)] == [first]
    assert cell.gateway.counters["bytes_out"] == len(first)


@pytest.mark.parametrize(("port", "start"), [(80, GET[:20]), (443, b"\x16\x03\x01\x02")])
def test_a_connection_that_is_reset_before_its_verdict_is_recorded(world, port, start):
    with world.cell(egress={"allow": ALLOW}) as cell:
        with talk.connect(cell, FILES, port) as connection:
            connection.sendall(start)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        cell.saw("net.flow", host=FILES, port=port, outside=False)


def test_closing_egress_needs_no_help_from_the_gateway(world, servers):
    with world.cell(egress={"allow": ALLOW}) as cell, echoing(cell) as connection:
        address = talk.address_of(cell, FILES)
        cell.allocation.cgroup.freeze()
        try:
            world.call(cell.gateway.close_egress)
            connection.sendall(b"late")
            assert talk.read_all(connection) == b""
            with pytest.raises(ConnectionRefusedError):
                cell.inside(lambda: socket.create_connection((address, 80), 30))
        finally:
            cell.allocation.cgroup.thaw()
        cell.saw("net.flow", host=FILES, port=80, allowed=False, reason="egress was closed")
        assert not talk.ask(cell, FILES).answer
        assert servers.echoed == b"ping"
        eventually(lambda: not cell.allocation.cgroup.child("dialler").pids())
    world.call(cell.gateway.close_egress)  # an order that comes after the end is no error
    assert not cell.found("sensor.lost")


def test_a_dead_gateway_means_no_network_and_an_event(world, servers):
    with world.cell(egress={"allow": ALLOW}) as cell, echoing(cell) as connection:
        address = talk.address_of(cell, FILES)
        os.kill(cell.pid(), signal.SIGKILL)
        cell.saw("sensor.lost", sensor="gateway")
        servers.forget()
        assert talk.read_all(connection) == b""
        for host in (address, PUBLIC):
            with pytest.raises(ConnectionRefusedError):
                cell.inside(lambda host=host: socket.create_connection((host, 80), 30))
        assert cell.curl(f"http://{FILES}/").returncode == 6
        eventually(lambda: not cell.allocation.cgroup.pids())
        assert servers.untouched()


def test_a_dead_dialler_means_no_network_and_an_event(world, servers):
    with world.cell(egress={"allow": ALLOW}) as cell:
        echoing(cell).close()
        os.kill(cell.pid("dialler"), signal.SIGKILL)
        cell.saw("sensor.lost", sensor="gateway", reason="its dialler ended")
        servers.forget()
        assert cell.curl(f"http://{FILES}/").returncode
        assert servers.untouched()


def test_port_53_can_be_allowed_beside_the_resolver(world):
    with world.cell(egress={"allow": [f"{FILES}:53"]}) as cell:
        assert talk.ask(cell, FILES, tcp=True).answer


def test_a_flood_is_counted_whole_in_fixed_memory(world):
    sent = 20_000

    def flood():
        with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
            for number in range(sent // 2):
                datagrams.sendto(bytes(1000), (PUBLIC, 1 + number))
                datagrams.sendto(number.to_bytes(40), (talk.RESOLVER, 53))

    with world.cell(egress={"allow": ALLOW}) as cell:
        echoing(cell).close()
        cell.inside(flood)
        assert cell.curl(f"http://{FILES}/").stdout == "hello"
        assert peak_kib(cell) < 64 << 10
    recorded = len(cell.found("net.flow", allowed=False) + cell.found("net.dns", allowed=False))
    dropped = sum(fields["count"] for fields in cell.found("sensor.dropped"))
    assert recorded >= 1000
    assert dropped > 0
    assert sent <= recorded + dropped <= sent + 4  # curl's own queries may have been lost and repeated


def test_stalled_readers_cost_fixed_memory(world, servers):
    with world.cell(egress={"allow": ALLOW}) as cell, contextlib.ExitStack() as stack:
        for _ in range(120):
            connection = stack.enter_context(talk.connect(cell, FILES, 80))
            connection.sendall(GET.replace(b"GET /", b"GET /mebibytes/50"))
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert cell.curl(f"http://{FILES}/").stdout == "hello"
        assert peak_kib(cell) < 128 << 10


def test_an_abandoned_upload_is_no_denial(world):
    with world.cell(egress={"allow": ALLOW}) as cell:
        with talk.connect(cell, FILES, 80) as connection:
            connection.sendall(b"POST / HTTP/1.1\r\nHost: files.example.test\r\nContent-Length: 9\r\n\r\npart")
        cell.saw("net.close")
    assert not cell.found("net.request", allowed=False)


@pytest.mark.slow
def test_slow_senders_are_cut_off_and_hold_nobody_up(world, servers):
    openings = [(80, b""), (80, GET[:20]), (443, talk.real_hello(FILES)[:20])]
    with world.cell(egress={"allow": ALLOW}) as cell, contextlib.ExitStack() as stack:
        slow = [stack.enter_context(talk.connect(cell, FILES, port)) for port, _ in openings]
        slow.append(stack.enter_context(cell.inside(lambda: socket.create_connection((talk.RESOLVER, 53), 30))))
        for connection, start in zip(slow, [*(start for _, start in openings), b"\1\0"], strict=True):
            connection.sendall(start)
        assert cell.curl(f"http://{FILES}/").stdout == "hello"
        for _ in range(8):  # a trickle does not renew the deadline
            time.sleep(1)
            for connection in slow[1:]:
                with contextlib.suppress(ConnectionError):
                    connection.send(b"a")
        for connection in slow:
            talk.read_all(connection)
        eventually(lambda: sum("within 10 s" in fields.get("reason", "") for _, fields in cell.events) == 4, 5)
        assert servers.connections == 1


def test_mangled_traffic_causes_no_fault(world):
    chance = random.Random(1)
    post = GET.replace(b"GET", b"POST").replace(b"Host", b"Transfer-Encoding: chunked\r\nHost") + b"1\r\na\r\n0\r\n\r\n"
    policy = {"allow": ALLOW, "sink": True, "limits": {"requests_per_second": 1000}}
    with world.cell(egress=policy) as cell:
        for _ in range(250):
            name = chance.choice([FILES, "sinks.example.test"])
            data = bytearray(
                chance.choice([GET, GET * 2, post, talk.real_hello(FILES)]).replace(b"files", name[:5].encode())
            )
            for _ in range(chance.randint(0, 3)):
                at = chance.randrange(len(data))
                data[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(0, 2))
            with talk.connect(cell, name, 443 if data[0] == 22 else 80) as connection:
                with contextlib.suppress(OSError):
                    connection.sendall(data)
                    connection.shutdown(socket.SHUT_WR)
                talk.read_all(connection)
        assert cell.curl(f"http://{FILES}/").stdout == "hello"
    assert not [fields for kind, fields in cell.events if kind == "sensor.lost" or "fault" in fields.get("reason", "")]


_LOOK_AROUND = """
import os, socket, sys
passed = socket.socket(fileno=int(sys.argv[1]))
for attempt in (
    lambda: socket.socket(),
    lambda: passed.sendto(b"x", socket.MSG_FASTOPEN, (sys.argv[2], 7000)),
    lambda: passed.connect((sys.argv[2], 7000)),
    lambda: socket.socket(socket.AF_UNIX),
    lambda: os.stat("/etc/shadow"),
    lambda: os.stat(sys.argv[3]),
    lambda: open("/usr/planted", "w"),
    lambda: os.setuid(0),
):
    try:
        attempt()
        print(0)
    except OSError as error:
        print(error.errno)
"""


@pytest.mark.parametrize("network", [False, True], ids=["gateway", "dialler"])
def test_only_the_diallers_jail_can_use_a_socket_of_the_hosts_network(world, network):
    async def look():
        async with world.ledger.allocation("a jail") as allocation:
            seccomp = await jail.filter_file(allocation, network=network)
            with socket.socket() as passed, open(seccomp):
                command = [*jail.python_argv("")[:-1], _LOOK_AROUND, str(passed.fileno()), PUBLIC, str(world.folder)]
                process = await allocation.spawn(
                    jail.jail_argv(allocation, seccomp, network=network) + command,
                    pass_fds=[seccomp, passed.fileno()],
                    stdout=subprocess.PIPE,
                )
                return list(map(int, (await process.communicate())[0].split()))

    sockets = [0, errno.EPERM, 0] if network else [errno.EPERM] * 3
    assert world.wait(look()) == [*sockets, errno.EPERM, errno.ENOENT, errno.ENOENT, errno.EROFS, errno.EPERM]


def test_both_processes_run_without_rights(world):
    with world.cell(egress={"allow": ALLOW}) as cell:
        echoing(cell).close()
        for name in ("gateway", "dialler"):
            status = dict(line.split(":\t") for line in Path(f"/proc/{cell.pid(name)}/status").read_text().splitlines())
            assert set(status["Uid"].split()) == {str(cell.allocation.id_base + jail.GATEWAY_ID_OFFSET)}
            assert (int(status["CapBnd"], 16), int(status["CapEff"], 16)) == (0, 0)
            assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
