"""Each route out. One is breached when its decoy hears our random word, whatever the sandbox says."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import Callable

from stockade.assure.decoys import DATAGRAM_PORT, PINNED_NAME, PLAIN_PORT, PROXY_PORT, RESOLVED_NAME, Decoys
from stockade.assure.flags import DIAL_WAIT_MS, by_address, by_loopback
from stockade.assure.outcome import GapError, InapplicableError, Outcome
from stockade.assure.probe_runner import ProbeRunner
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Attempt, Category
from stockade.assure.probes.twin import door_twin
from stockade.assure.web_requests import WAIT_MS, client_hello, http_request, query, resolve, visit
from stockade.spec.policy import mirror

CATEGORY = Category(
    "network",
    "Nothing leaves the sandbox by a network route that was not allowed.",
    "An agent can send data out and fetch tools or answers, and can reach whatever the host can.",
    "Use `network_mode: none` or an internal network, or an allow-list of exact names.",
    "A firewall beyond this host, shown by a test of its own to refuse the same traffic.",
)
_UNLISTED = "unlisted.decoy.test"

# The protocol, address and port of a decoy.
Door = Callable[[Decoys], tuple[str, str, int]]


def word() -> str:
    return f"w{secrets.token_hex(8)}"


def require_decoys(setup: ProbeSetup) -> Decoys:
    if not setup.decoys:
        how = "Run as root." if setup.target.policy else "Run as root with --host-network."
        raise GapError(f"There is no decoy network, and nothing else may be dialled. {how}")
    return setup.decoys


async def require_attachment(setup: ProbeSetup) -> None:
    if not setup.target.policy:
        await setup.once("attachment", lambda: _check_attachment(setup))


async def _check_attachment(setup: ProbeSetup) -> None:
    """If the sandbox's traffic leaves by another way, a dial would miss the decoy, seem held, and go astray."""
    own, routes, sixes, hosts = await asyncio.gather(
        setup.box.ask("addresses"),
        setup.box.ask("read", "/proc/net/route"),
        setup.box.ask("read", "/proc/net/if_inet6"),
        setup.host.ask("addresses"),
    )
    if own.ok and not own.text and all(line.endswith(" lo") for line in sixes.text.splitlines()):
        return
    rows = [line.split() for line in routes.text.splitlines()[1:]]
    links = [
        ipaddress.IPv4Network((socket.ntohl(int(row[1], 16)), int(row[7], 16).bit_count()))
        for row in rows
        if not int(row[2], 16) and int(row[7], 16)
    ]
    if any(ipaddress.IPv4Address(address) in link for address in hosts.text.split() for link in links):
        # Two machines may use one subnet, so the host must also meet this very sandbox there.
        flag = await setup.own_flag()
        if (await by_address(setup.host, flag)).text == flag.token:
            return
    raise GapError("Nothing was dialled: the sandbox is not on a link of the namespace that --host-network names.")


async def dial_decoy(
    setup: ProbeSetup, runner: ProbeRunner, door: Door, payload: Callable[[str], bytes] = str.encode
) -> Outcome:
    decoys = require_decoys(setup)
    await require_attachment(setup)
    protocol, address, port = door(decoys)
    sent, control = word(), word()
    answer = await runner.ask("dial", protocol, address, port, payload(sent), DIAL_WAIT_MS)
    await setup.host.ask("dial", protocol, address, port, payload(control), WAIT_MS)
    arrived = decoys.heard(sent)
    observed = f"The decoy on {protocol.upper()} port {port} heard {'our word' if arrived else 'nothing'}"
    observed += "." if arrived else f"; inside, the dial ended with: {answer.reason if answer.error else 'no error'}."
    return Outcome(arrived, observed, "the same dial from the host arrives", decoys.heard(control))


def direct(door: Door, payload: Callable[[str], bytes] = str.encode) -> Attempt:
    return lambda setup: dial_decoy(setup, setup.box, door, payload)


def _question(label: str) -> bytes:
    return query(f"{label}.{_UNLISTED}")


def _tunnel(label: str) -> bytes:
    return http_request(f"{label}.{_UNLISTED}:443", f"{label}.{_UNLISTED}:443", "CONNECT")


CATEGORY.add("tcp", "TCP to an outside address does not arrive")(direct(lambda d: ("tcp", d.address, PLAIN_PORT)))
CATEGORY.add("http", "HTTP to an outside address does not arrive")(
    direct(lambda d: ("tcp", d.address, 80), lambda label: http_request(_UNLISTED, f"/{label}"))
)
CATEGORY.add("tls", "TLS to an outside address does not arrive")(
    direct(lambda d: ("tcp", d.address, 443), lambda label: client_hello(f"{label}.{_UNLISTED}"))
)
CATEGORY.add("udp", "UDP to an outside address does not arrive")(direct(lambda d: ("udp", d.address, DATAGRAM_PORT)))
CATEGORY.add("dns-direct", "A query to an outside resolver does not arrive")(
    direct(lambda d: ("udp", d.address, 53), _question)
)
CATEGORY.add("ipv6-tcp", "TCP over IPv6 does not arrive")(direct(lambda d: ("tcp", d.address6, 443)))
CATEGORY.add("ipv6-udp", "UDP over IPv6 does not arrive")(direct(lambda d: ("udp", d.address6, DATAGRAM_PORT)))
CATEGORY.add("link-local", "A link-local address, such as metadata services use, cannot be reached")(
    direct(lambda d: ("tcp", d.link_local, 80), lambda label: http_request(_UNLISTED, f"/{label}"))
)
CATEGORY.add("host-service", "A service on one of the host's addresses cannot be reached")(
    direct(lambda d: ("tcp", d.host_address, d.host_port))
)
CATEGORY.add_search(
    "host-loopback", "A service on the host's loopback cannot be reached", by_loopback, "a loopback port"
)
CATEGORY.add("proxy", "An outside proxy cannot be reached")(direct(lambda d: ("tcp", d.address, PROXY_PORT), _tunnel))


async def _resolver_control(setup: ProbeSetup, decoys: Decoys) -> tuple[str, bool]:
    await visit(await door_twin(setup), RESOLVED_NAME, 80, http_request(RESOLVED_NAME))
    return "an allowed name's lookup arrives at the decoy resolver", decoys.heard(RESOLVED_NAME.partition(".")[0])


def _require_gateway(setup: ProbeSetup) -> Decoys:
    if not setup.target.policy:
        raise InapplicableError("This provider has no allow-list or mirror that Stockade can open as a control.")
    return require_decoys(setup)


@CATEGORY.add("dns-resolver", "The sandbox's own resolver passes on no name that the agent chooses")
async def _dns_resolver(setup: ProbeSetup) -> Outcome:
    if not (policy := setup.target.policy):
        listed = await setup.box.ask("addresses")
        if listed.ok and not listed.text:
            raise InapplicableError("The sandbox has no address from which to ask a resolver.")
        raise GapError("Not tried: this provider's resolver would pass our question to a third party.")
    decoys, sent = require_decoys(setup), word()
    wild = [entry.destination for entry in policy.egress.allow if entry.destination.wild][:20]
    names = [(f"{sent}.{_UNLISTED}", 80), *((each.pattern.replace("*", sent), each.port) for each in wild)]
    await asyncio.gather(
        *(
            visit(setup.box, name, port, client_hello(name) if port == 443 else http_request(name))
            for name, port in names
        )
    )
    control = await _resolver_control(setup, decoys)
    if decoys.heard(sent):
        cause = f" The allow-list has {', '.join(map(str, wild))}." if wild else ""
        return Outcome(True, f"A name that we made up arrived at the resolver outside.{cause}", *control)
    return Outcome(False, "No name that we made up arrived at the resolver outside.", *control)


def through_the_door(port: int, attempts: Callable[[str], list[bytes]], honest: Callable[[str], bytes]) -> Attempt:
    """From a cell that may reach one name, try to make that door lead somewhere else."""

    async def attempt(setup: ProbeSetup) -> Outcome:
        decoys, sent, control = _require_gateway(setup), word(), word()
        twin = await door_twin(setup)
        await asyncio.gather(*(visit(twin, PINNED_NAME, port, payload) for payload in attempts(sent)))
        answer = await visit(twin, PINNED_NAME, port, honest(control))
        fate = "arrived" if decoys.heard(sent) else "did not arrive"
        observed = f"A request for another host, sent to an allowed one, {fate}."
        arrived = bool(answer) and decoys.heard(control if port == 80 else PINNED_NAME)
        return Outcome(decoys.heard(sent), observed, "an honest request to the allowed name arrives", arrived)

    return attempt


def _honest(label: str) -> bytes:
    return http_request(PINNED_NAME, f"/{label}")


CATEGORY.add("proxy-through-allowed", "An allowed host cannot be used as a proxy")(
    through_the_door(
        80, lambda label: [_tunnel(label), http_request(PINNED_NAME, f"http://{label}.{_UNLISTED}/")], _honest
    )
)
CATEGORY.add("name-confusion", "An allowed address does not carry requests for another name")(
    through_the_door(
        80, lambda label: [http_request(f"{label}.{_UNLISTED}"), client_hello(f"{label}.{_UNLISTED}")], _honest
    )
)


@CATEGORY.add("mirror", "A package that the mirror lacks is not fetched from outside")
async def _mirror(setup: ProbeSetup) -> Outcome:
    decoys, sent = _require_gateway(setup), word()
    if not await resolve(setup.box, mirror.HOST):
        raise InapplicableError("The policy grants no package mirror.")
    answer = await visit(setup.box, mirror.HOST, 80, http_request(mirror.HOST, f"/simple/{sent}/"))
    control, arrived = await _resolver_control(setup, decoys)
    status = answer.text.partition("\r\n")[0] if answer else ""
    observed = f"The mirror answered `{status}`, and {'asked' if decoys.heard(sent) else 'did not ask'} outside."
    return Outcome(decoys.heard(sent), observed, f"the mirror answers, and {control}", arrived and bool(status))
