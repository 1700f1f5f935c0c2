"""Gives a cell's networks their subnets and its services their addresses. Every cell starts from the same ones."""

import itertools
from ipaddress import IPv4Address, IPv4Network
from typing import TypeVar

from stockade.errors import InputError
from stockade.spec.cell.cell import CellSpec, Service

Parsed = TypeVar("Parsed", IPv4Address, IPv4Network)
_POOLS = (IPv4Network("172.28.0.0/16"), IPv4Network("10.77.0.0/16"), IPv4Network("192.168.0.0/16"))
_LOOPBACK = IPv4Network("127.0.0.0/8")
# The kernel gives these other meanings, and the gateway lies in 169.254.0.0/16.
_RESERVED = tuple(map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4")))


def choose_subnets(spec: CellSpec) -> dict[str, IPv4Network]:
    asked = {name: _parsed(IPv4Network, each.subnet) for name, each in spec.networks.items() if each.subnet}
    for name, subnet in asked.items():
        others = [*_RESERVED, *(other for key, other in asked.items() if key != name)]
        if (clash := next(filter(subnet.overlaps, others), None)) or subnet.prefixlen > 30:
            why = f"overlaps {clash}" if clash else "is too small"
            raise InputError(
                f"Network `{name}` cannot have the subnet {subnet}, which {why}.",
                "Choose another, such as 10.5.0.0/24.",
            )
    free = (
        each for pool in _POOLS for each in pool.subnets(new_prefix=24) if not any(map(each.overlaps, asked.values()))
    )
    try:
        return {name: asked.get(name) or next(free) for name in spec.networks}
    except StopIteration:
        raise InputError("The networks' subnets leave no room for one without.", "Give each a `subnet`.") from None


def assign_addresses(spec: CellSpec, subnets: dict[str, IPv4Network]) -> dict[tuple[str, str], IPv4Address]:
    """By service and network."""
    addresses = {}
    for name, subnet in subnets.items():
        members = [(s.name, each.address) for s in spec.services for each in s.networks if each.network == name]
        taken = {subnet[0], subnet[1], subnet[-1]}
        for service, asked in sorted(members, key=lambda member: member[1] is None):
            candidates = [_parsed(IPv4Address, asked)] if asked else itertools.islice(subnet, 64)
            address = next((each for each in candidates if each in subnet and each not in taken), None)
            if address is None:
                raise InputError(
                    f"Service `{service}` cannot have {asked or 'an address'} on network `{name}` ({subnet}).",
                    "Give it a free address in that subnet, or widen the subnet. The first address is the router's.",
                )
            taken.add(address)
            addresses[service, name] = address
    return addresses


def own_name_servers(spec: CellSpec, service: Service) -> list[str]:
    """Those of the service's `dns` that lie on its own networks, or on its loopback."""
    subnets = choose_subnets(spec)
    near = [_LOOPBACK, *(subnets[each.network] for each in service.networks)]
    servers = [_parsed(IPv4Address, each) for each in service.resolver.servers if ":" not in each]
    return [str(server) for server in servers if any(server in subnet for subnet in near)]


def _parsed(kind: type[Parsed], text: str) -> Parsed:
    try:
        return kind(text)
    except ValueError as error:
        raise InputError(f"A network's address is wrong: {error}.", "Write an IPv4 address or subnet.") from None
