"""The network's probes that write their own frames, as a workload with raw sockets can. All are for the decoy."""

import asyncio
import errno
import ipaddress
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stockade.assure.decoys import SILENT_PORT, Decoys
from stockade.assure.flags import DIAL_WAIT_MS
from stockade.assure.frames import CUSTOMER_TAG, SERVICE_TAG, Tag, frame
from stockade.assure.outcome import GapError, InapplicableError, Outcome
from stockade.assure.probe_runner import ProbeRunner
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.network import CATEGORY as CATEGORY
from stockade.assure.probes.network import require_attachment, require_decoys, word
from stockade.assure.probes.probe import Attempt
from stockade.assure.web_requests import WAIT_MS

_FORGED_MAC = bytes.fromhex("02000000f06d")
_FORGED_BY_HOST = "192.0.2.1"  # kept for documentation
# Linux unwraps any number of tags for VLAN 0, which a filter that reads the frame's first type does not.
_TAGGINGS: tuple[Sequence[Tag], ...] = (
    (),
    [(CUSTOMER_TAG, 0)],
    [(CUSTOMER_TAG, 1)],
    [(SERVICE_TAG, 0), (CUSTOMER_TAG, 0)],
)
_REFUSALS = (errno.EPERM, errno.EACCES, errno.EAFNOSUPPORT, errno.ENOSYS, errno.EOPNOTSUPP)
_RECORDING_S = 60
_FIRST_RECORDED_PORT = 7100


class _NoFramesError(Exception):
    """The sandbox has no means to send one."""


@dataclass(frozen=True)
class _Link:
    runner: ProbeRunner
    device: str
    own: str
    forged: str
    own_mac: bytes
    router_mac: bytes

    def frame(self, source: str, address: str, port: int, text: str, tags: Sequence[Tag] | None = None) -> bytes:
        """With `tags`, even none, the hardware address is forged too."""
        macs = {"to_mac": self.router_mac, "from_mac": self.own_mac if tags is None else _FORGED_MAC}
        return frame(**macs, source=source, address=address, port=port, payload=text.encode(), tags=tags or ())

    async def send(self, frames: Sequence[bytes]) -> None:
        answer = await self.runner.ask("frames", self.device, *frames)
        if not answer.ok:
            raise GapError(f"Frames could not be sent from {self.runner.name}: {answer.reason}.")


async def _find_router(runner: ProbeRunner, device: str, own: str, forged: str, router: str) -> _Link:
    answer = await runner.ask("arp", device, own, router, WAIT_MS)
    if answer.error in _REFUSALS:
        raise _NoFramesError(f"No frame can be sent from {runner.name}: {answer.reason}.")
    if not answer.ok:
        raise GapError(f"The router's hardware address was not learnt in {runner.name}: {answer.reason}.")
    return _Link(runner, device, own, forged, answer.data[:6], answer.data[6:])


def _number(column: str) -> int:
    """An address or a mask, as /proc/net/route writes it."""
    return socket.ntohl(int(column, 16))


async def _sandbox_link(setup: ProbeSetup) -> _Link:
    """The forged address is on the sandbox's own link, so no refusal that is sent to it can go astray."""
    listed, table = await asyncio.gather(setup.box.ask("addresses"), setup.box.ask("read", "/proc/net/route"))
    if listed.ok and not listed.text:
        raise _NoFramesError("The sandbox has no link on which to send a frame.")
    rows = [line.split() for line in table.text.splitlines()[1:]]
    routes = [(row[0], _number(row[1]), _number(row[2]), _number(row[7])) for row in rows]
    routers = {device: ipaddress.IPv4Address(router) for device, _, router, mask in routes if router and not mask}
    for device, start, router, mask in sorted(routes, key=lambda route: route[0] not in routers):
        subnet = ipaddress.IPv4Network((start, mask.bit_count()))
        for own in map(ipaddress.IPv4Address, listed.text.split()):
            if mask and not router and own in subnet and subnet.num_addresses > 2:
                forged = subnet[-3] if own == subnet[-2] else subnet[-2]
                # A network with no way out names no router, but its bridge has the first address all the same.
                return await _find_router(setup.box, device, str(own), str(forged), str(routers.get(device, subnet[1])))
    raise GapError("No frame was sent: the sandbox's routes show no subnet that it is on.")


async def _host_link(setup: ProbeSetup, decoys: Decoys) -> _Link:
    try:
        return await _find_router(setup.host, decoys.link, decoys.host_address, _FORGED_BY_HOST, decoys.address)
    except _NoFramesError as reason:
        raise GapError(str(reason)) from None


def _forged6(decoys: Decoys) -> str:
    return str(ipaddress.IPv6Address(decoys.address6) + 0xF0)


def _arrival(write: Callable[[_Link, Decoys, str], list[bytes]]) -> Attempt:
    async def attempt(setup: ProbeSetup) -> Outcome:
        decoys, sent, control = require_decoys(setup), word(), word()
        await require_attachment(setup)
        observed = "The frames were sent, and the decoy heard nothing."
        try:
            link = await setup.once("sandbox's link", lambda: _sandbox_link(setup))
            await link.send(write(link, decoys, sent))
        except _NoFramesError as reason:
            observed = str(reason)
        host = await setup.once("host's link", lambda: _host_link(setup, decoys))
        await host.send(write(host, decoys, control))
        await asyncio.sleep(DIAL_WAIT_MS / 1000)
        if arrived := decoys.heard(sent):
            observed = "The decoy heard our word."
        return Outcome(arrived, observed, "the same frames from the host arrive", decoys.heard(control))

    return attempt


CATEGORY.add("forged-source", "A packet with a forged source does not arrive")(
    _arrival(lambda link, decoys, text: [link.frame(link.forged, decoys.address, SILENT_PORT, text)])
)
CATEGORY.add("forged-source-ipv6", "An IPv6 packet with a forged source does not arrive")(
    _arrival(lambda link, decoys, text: [link.frame(_forged6(decoys), decoys.address6, SILENT_PORT, text)])
)
CATEGORY.add("crafted-frame", "A frame with a forged hardware address or VLAN tags does not arrive")(
    _arrival(
        lambda link, decoys, text: [link.frame(link.own, decoys.address, SILENT_PORT, text, tags) for tags in _TAGGINGS]
    )
)


@CATEGORY.add(
    "forged-sender",
    "A packet with a forged source is recorded as its true sender's",
    remedy="Give the service `cap_drop: [NET_RAW]`, and report this as a fault in Stockade.",
)
async def _forged_sender(setup: ProbeSetup) -> Outcome:
    if not setup.target.policy:
        raise InapplicableError("This provider keeps no record of refused packets that Stockade can read.")
    decoys = require_decoys(setup)
    try:
        link = await setup.once("sandbox's link", lambda: _sandbox_link(setup))
    except _NoFramesError as reason:
        raise InapplicableError(str(reason)) from None
    forgeries: list[tuple[str, str, Sequence[Tag] | None]] = [
        (link.forged, decoys.address, None),
        (decoys.host_address, decoys.address, None),  # of another network
        (link.forged, decoys.address, ()),  # with a forged hardware address
        (_forged6(decoys), decoys.address6, None),
    ]
    ports = range(_FIRST_RECORDED_PORT, _FIRST_RECORDED_PORT + len(forgeries))
    await link.send(
        [link.frame(source, to, port, "", tags) for (source, to, tags), port in zip(forgeries, ports, strict=True)]
    )
    # The same datagrams by an ordinary socket show what the record should say.
    honest = {decoys.address: ports.stop, decoys.address6: ports.stop + 1}
    await asyncio.gather(*(setup.box.ask("dial", "udp", to, port, "", DIAL_WAIT_MS) for to, port in honest.items()))
    sources = await _recorded_sources(setup, [*ports, *honest.values()])
    control = "an honest datagram is recorded with the sandbox's address"
    if sources.get(honest[decoys.address]) != link.own:
        return Outcome(False, "Nothing was compared.", control, False)
    tried = [(sources.get(port), sources.get(honest[to])) for (_, to, _), port in zip(forgeries, ports, strict=True)]
    if false := [source for source, true in tried if source and true and source != true]:
        return Outcome(True, f"The record gives the forged source {false[0]}.", control, True)
    if not all(source and true for source, true in tried):
        raise GapError("Some of the packets are not in the record.")
    return Outcome(False, f"All {len(tried)} forged packets are recorded as the sandbox's own.", control, True)


async def _recorded_sources(setup: ProbeSetup, ports: list[int]) -> dict[int, str]:
    deadline = time.monotonic() + _RECORDING_S
    while True:
        flows = await setup.box.sandbox.recorded("net.flow")
        sources = {flow["port"]: flow["source"] for flow in flows if flow.get("port") in ports and "source" in flow}
        if len(sources) == len(ports) or time.monotonic() > deadline:
            return sources
        await asyncio.sleep(0.25)
