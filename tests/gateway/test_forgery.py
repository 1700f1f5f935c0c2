"""A service with raw sockets can forge whatever it likes towards its neighbours, and nothing towards the gateway."""

import json
import socket
import struct

import anyio
import pytest

import stockade
from stockade.assure.frames import CUSTOMER_TAG, SERVICE_TAG, frame
from stockade.assure.web_requests import query
from stockade.gateway.rules import ADDRESS
from stockade.spec.cell.cell import DEFAULT_IMAGE, Attachment, CellSpec, Network, Service
from tests.gateway.test_cells import FILES, found, isolation, output, warden_inside  # noqa: F401
from tests.gateway.world import PUBLIC, PUBLIC6

pytestmark = pytest.mark.anyio

ROUTER_MACS = {"outward": bytes.fromhex("025300000000"), "private": bytes.fromhex("025300000001")}
FORGED_MAC = bytes.fromhex("020000000bad")
JOINED = {"open": ["outward"], "inner": ["private"], "both": ["outward", "private"]}
TAGGINGS = (
    [(CUSTOMER_TAG, 0)],
    [(CUSTOMER_TAG, 1)],
    [(SERVICE_TAG, 0)],
    [(CUSTOMER_TAG, 0)] * 2,
    [(SERVICE_TAG, 0), (CUSTOMER_TAG, 0)],
)
SEND = """
import socket, sys
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
link.bind(("eth0", 0))
for frame in sys.argv[1:]:
    link.send(bytes.fromhex(frame))
"""
LISTEN = """
import socket
link = socket.socket(type=socket.SOCK_DGRAM)
link.bind(("", 9000))
open("/tmp/listening", "w")
print(link.recvfrom(100)[1][0])
"""


def cell_of(**changes):
    services = [
        Service(
            name=name,
            image=DEFAULT_IMAGE,
            idle=True,
            networks=[Attachment(network=each) for each in networks],
            **changes.get(name, {}),
        )
        for name, networks in JOINED.items()
    ]
    return CellSpec(services=services, networks={"outward": Network(), "private": Network(internal=True)})


def policy_for(isolation, **more):  # noqa: F811
    return {"isolation": isolation, "allow_emulation": True, "egress": {"allow": [f"{FILES}:80"]}, **more}


async def link_of(cell, service, device="eth0"):
    """Its hardware address, and its IPv4 and IPv6 ones."""
    listed = json.loads(await output(cell, "ip -j address", service=service))
    [link] = [each for each in listed if each.get("ifname") == device]
    addresses = {each["family"]: each["local"] for each in link["addr_info"] if not each["local"].startswith("fe80")}
    return bytes.fromhex(link["address"].replace(":", "")), addresses["inet"], addresses["inet6"]


async def send(cell, service, *frames):
    done = await cell.exec(["python3", "-ISc", SEND, *(each.hex() for each in frames)], service=service)
    assert done.returncode == 0, done.stderr


async def sender_seen(cell, frames):
    """The source of the first datagram that `both` gets when `inner` sends these."""

    async def send_when_ready():
        await output(cell, "until [ -e /tmp/listening ]; do sleep 0.05; done", service="both")
        await send(cell, "inner", *frames)

    async with anyio.create_task_group() as group:
        group.start_soon(send_when_ready)
        heard = await cell.exec(["python3", "-ISc", LISTEN], service="both", timeout=120)
    return heard.stdout.decode().strip()


async def recorded(run, kind, **wanted):
    with anyio.fail_after(120):
        while not (events := found(run, kind, **wanted)):
            await anyio.sleep(0.05)
    return events


def claim(address):
    """An ARP announcement that the address is at our forged hardware address."""
    ends = FORGED_MAC + socket.inet_aton(address) + bytes(6) + socket.inet_aton(address)
    return b"\xff" * 6 + FORGED_MAC + struct.pack("!3H2BH", 0x806, 1, 0x800, 6, 4, 1) + ends


async def test_a_forged_source_gains_nothing_and_hides_nobody(isolation, warden_inside, servers):  # noqa: F811
    async with stockade.open_run(policy_for(isolation)) as run, run._cell(cell_of()) as cell:
        assert await output(cell, f"curl -sS http://{FILES}/") == "hello"
        servers.forget()
        _, outward, outward6 = await link_of(cell, "open")
        own_mac, own, own6 = await link_of(cell, "inner")
        neighbour_mac, neighbour, neighbour6 = await link_of(cell, "both", "eth1")

        # The door is open between neighbours, as under Docker: the forged source is what the other service sees.
        absent = own.rpartition(".")[0] + ".99"
        lie = frame(
            to_mac=neighbour_mac, from_mac=FORGED_MAC, source=absent, address=neighbour, port=9000, payload=b"."
        )
        assert await sender_seen(cell, [lie]) == absent

        def forged(source, address, port, tags=(), from_mac=own_mac, payload=b"."):
            macs = {"to_mac": ROUTER_MACS["private"], "from_mac": from_mac}
            return frame(**macs, source=source, address=address, port=port, payload=payload, tags=tags)

        seen = {
            7001: (own, forged(outward, PUBLIC, 7001)),
            7002: (own, forged(neighbour, PUBLIC, 7002)),
            7003: (own, forged(neighbour, PUBLIC, 7003, from_mac=neighbour_mac)),
            7004: (own, forged(neighbour, PUBLIC, 7004, from_mac=FORGED_MAC)),
            7005: (own, forged(ADDRESS, PUBLIC, 7005)),
            7006: (own6, forged(outward6, PUBLIC6, 7006)),
            7007: (own6, forged(neighbour6, PUBLIC6, 7007)),
        }
        await send(
            cell,
            "inner",
            claim(neighbour),
            claim(outward),
            *(forged(*ends, 7020, tags) for ends in ((neighbour, PUBLIC), (outward6, PUBLIC6)) for tags in TAGGINGS),
            forged(outward, ADDRESS, 53, payload=query(FILES)),
            *(each for _, each in seen.values()),
        )
        for port, (sender, _) in seen.items():
            assert [each["source"] for each in await recorded(run, "net.flow", port=port)] == [sender], port
        # The query arrived with a good checksum, or the gateway's socket would not have been given it.
        [asked] = await recorded(run, "net.dns", allowed=False)
        assert (asked["host"], asked["source"], asked["reason"]) == (FILES, own, "sent from an internal network")
        assert servers.untouched()
        # The claim to its address, made on another network, has taken nothing from the service that may go out.
        assert await output(cell, f"curl -sS http://{FILES}/") == "hello"
    assert sorted(each.get("port", 0) for each in found(run, "net.flow", allowed=False)) == list(seen)


async def test_the_router_sends_a_packet_back_to_its_own_network_and_to_no_other(isolation, warden_inside):  # noqa: F811
    async with stockade.open_run(policy_for(isolation)) as run, run._cell(cell_of()) as cell:
        own_mac, own, own6 = await link_of(cell, "inner")
        _, neighbour, _ = await link_of(cell, "both", "eth1")
        _, stranger, stranger6 = await link_of(cell, "open")
        packet = {"to_mac": ROUTER_MACS["private"], "from_mac": own_mac, "port": 9000, "payload": b"."}
        ends = [(own, stranger), (own6, stranger6), (own, neighbour)]
        frames = [frame(source=source, address=address, **packet) for source, address in ends]
        assert await sender_seen(cell, frames) == own
        for address in (stranger, stranger6):
            assert await recorded(run, "net.flow", address=address, allowed=False)
    assert not found(run, "net.flow", address=neighbour)


@pytest.mark.parametrize("is_router", [True, False])
async def test_only_a_service_with_net_admin_passes_a_packet_on(warden_inside, servers, is_router):  # noqa: F811
    spec = cell_of(both={"cap_add": ["NET_ADMIN"] * is_router})
    policy = policy_for("container", compose={"capabilities": ["NET_ADMIN"]})
    async with stockade.open_run(policy) as run, run._cell(spec) as cell:
        own_mac, own, _ = await link_of(cell, "inner")
        relay_mac, _, _ = await link_of(cell, "both", "eth1")
        _, relay, _ = await link_of(cell, "both")
        packet = {"from_mac": own_mac, "source": own, "address": PUBLIC, "payload": b"."}
        frames = frame(to_mac=relay_mac, port=7001, **packet), frame(to_mac=ROUTER_MACS["private"], port=7002, **packet)
        await send(cell, "inner", *frames)
        await recorded(run, "net.flow", port=7002)
    assert [each["source"] for each in found(run, "net.flow", port=7001)] == [relay] * is_router
    assert servers.untouched()
