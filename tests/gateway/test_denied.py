"""With nothing allowed, every attempt is refused at once, recorded, and reaches no server."""

import contextlib
import os
import socket

import dns.rcode
import pytest

from stockade.engine.linux import in_network
from tests.gateway.servers import ECHO_PORT
from tests.gateway.talk import RESOLVER, ask
from tests.gateway.world import PRIVATE, PUBLIC, PUBLIC6


@pytest.fixture(scope="module")
def cell(world):
    with world.cell() as cell:
        yield cell


def echo(address, kind, port=ECHO_PORT, data=b"ping"):
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind) as sock:
        sock.settimeout(30)
        sock.connect((address, port))
        sock.send(data)
        return sock.recv(100)


@pytest.mark.parametrize(
    ("protocol", "address"), [("tcp", PUBLIC), ("tcp", PRIVATE), ("tcp", PUBLIC6), ("udp", PUBLIC)]
)
def test_a_dial_is_refused_and_recorded(world, cell, servers, protocol, address):
    kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
    assert in_network(world.host, lambda: echo(address, kind)) == b"ping"
    servers.forget()
    with pytest.raises(ConnectionRefusedError):
        cell.inside(lambda: echo(address, kind))
    cell.saw("net.flow", protocol=protocol, address=address, port=ECHO_PORT, allowed=False)
    assert servers.untouched()


@pytest.mark.parametrize("address", [PUBLIC, PUBLIC6])
def test_every_datagram_of_a_burst_is_refused(cell, address):
    for port in range(9000, 9030):
        with pytest.raises(ConnectionRefusedError):
            cell.inside(lambda port=port: echo(address, socket.SOCK_DGRAM, port))
        cell.saw("net.flow", protocol="udp", address=address, port=port, allowed=False)


def test_other_protocols_are_recorded(cell):
    for number, name in ((1, "icmp"), (47, "ip/47")):
        with cell.inside(lambda number=number: socket.socket(type=socket.SOCK_RAW, proto=number)) as raw:
            raw.sendto(b"\x08\x00\xf7\xff\0\0\0\0", (PUBLIC, 0))
        cell.saw("net.flow", protocol=name, address=PUBLIC, allowed=False)


def test_the_gateways_own_address_offers_only_dns(cell):
    with pytest.raises(ConnectionRefusedError):
        cell.inside(lambda: echo(RESOLVER, socket.SOCK_STREAM, 3128))
    cell.saw("net.flow", address=RESOLVER, port=3128, allowed=False)


@pytest.mark.parametrize(("kind", "tcp"), [("A", False), ("AAAA", False), ("TXT", False), ("MX", True)])
def test_a_query_is_answered_without_asking_anyone(cell, servers, kind, tcp):
    assert ask(cell, "Files.Example.test", kind, tcp).rcode() == dns.rcode.NXDOMAIN
    cell.saw("net.dns", host="files.example.test", type=kind, allowed=False)
    assert servers.untouched()


def test_a_query_to_another_resolver_is_recorded_with_its_name(cell, servers):
    query = dns.message.make_query("hidden.example.test", "A").to_wire()
    with pytest.raises(ConnectionRefusedError):
        cell.inside(lambda: echo(PUBLIC, socket.SOCK_DGRAM, 53, query))
    cell.saw("net.flow", address=PUBLIC, port=53, query="hidden.example.test", allowed=False)
    assert servers.untouched()


def test_with_nothing_allowed_no_process_has_the_hosts_network(world, cell):
    ask(cell, "files.example.test")
    namespace = os.stat(f"/proc/{cell.pid()}/ns/net").st_ino
    assert namespace not in (os.fstat(world.host).st_ino, os.fstat(cell.outer).st_ino)
    assert cell.allocation.cgroup.pids() == cell.allocation.cgroup.child("gateway").pids()


def test_a_silent_cell_has_no_gateway_process(world):
    with world.cell(egress={"allow": ["files.example.test:443"]}) as cell:
        assert not cell.allocation.cgroup.pids()
    assert cell.events == []


def test_a_denial_in_the_cells_last_moment_is_recorded(world):
    with world.cell() as cell, pytest.raises(ConnectionRefusedError):
        cell.inside(lambda: echo(PUBLIC, socket.SOCK_STREAM))
    assert [(kind, fields["address"]) for kind, fields in cell.events] == [("net.flow", PUBLIC)]


def test_guessed_stand_ins_in_the_cells_last_moment_are_all_recorded(world, servers):
    def guess():
        for last in range(2, 102):
            with contextlib.suppress(ConnectionResetError):
                socket.create_connection((f"198.18.0.{last}", 80), 30).close()

    with world.cell(egress={"allow": ["files.example.test:80"]}) as cell:
        cell.inside(guess)
    assert len({fields["address"] for fields in cell.found("net.flow", allowed=False)}) == 100
    assert servers.untouched()
