"""Translates what a compose file says of networks, names and addresses."""

import ipaddress
from typing import Any

from stockade.errors import InputError
from stockade.inputs.compose import schema
from stockade.inputs.compose.sources import Sources

_HOST_GATEWAY = "host-gateway"


def translate_network(name: str, network: schema.Network) -> dict[str, Any]:
    subnet = None
    for entry in network.ipam.config:
        try:
            subnet = ipaddress.IPv4Network(entry.subnet)
        except ValueError as error:
            raise InputError(f"the network `{name}`: {error}.", "Write its `subnet` like 10.5.0.0/24.") from None
        if entry.gateway and entry.gateway not in map(str, [subnet[1]] if subnet.prefixlen < 32 else []):
            raise InputError(
                f"the network `{name}` has `gateway: {entry.gateway}`, but a cell's router has the first address.",
                "Remove `gateway`.",
            )
    return {"internal": network.internal, "subnet": subnet and str(subnet)}


def network_fields(service: schema.Service, sources: Sources, notices: list[str]) -> dict[str, Any]:
    kind, _, owner = (service.network_mode or "").partition(":")
    return {
        "hostname": service.hostname,
        "domain": service.domainname,
        "networks": _attachments(service, sources),
        "network_of": owner if kind == "service" else None,
        "extra_hosts": _extra_hosts(service, notices),
        "links": {alias or target: target for target, _, alias in (link.partition(":") for link in service.links)},
        "resolver": {
            "servers": service.dns,
            "search": [domain for domain in service.dns_search if domain != "."],
            "options": service.dns_opt,
        },
    }


def _attachments(service: schema.Service, sources: Sources) -> list[dict[str, Any]]:
    mode = service.network_mode or ""
    if mode and service.networks:
        raise InputError("`network_mode` and `networks` exclude each other.", "Remove one of them.")
    if mode in ("none", "host") or mode.startswith("service:"):
        return []
    if mode not in ("", "bridge", "default"):
        raise InputError(f"`network_mode: {mode}` is not supported.", "Use `none`, `bridge` or `service:NAME`.")
    attachments = service.networks or {"default": schema.Attachment()}
    addresses = {
        network: attachment.ipv4_address
        for network, attachment in attachments.items()
        if attachment.ipv4_address and network not in sources.waiting_networks
    }
    for network, address in addresses.items():
        _check_address(address, network, sources.networks.get(network))
    return [
        {"network": network, "aliases": attachment.aliases, "address": addresses.get(network)}
        for network, attachment in attachments.items()
    ]


def _check_address(address: str, name: str, network: schema.Network | None) -> None:
    subnets = [entry.subnet for entry in network.ipam.config] if network else []
    try:
        inside = any(ipaddress.IPv4Address(address) in ipaddress.IPv4Network(subnet) for subnet in subnets)
    except ValueError:
        inside = False
    if not inside:
        raise InputError(
            f"`ipv4_address: {address}` is not in a subnet of the network `{name}`.",
            "Give that network an `ipam.config` with a `subnet` that holds it.",
        )


def _extra_hosts(service: schema.Service, notices: list[str]) -> dict[str, str]:
    """A name for the host is left to the resolver, so the gateway judges it as it does any other."""
    for host, address in service.extra_hosts.items():
        if address == _HOST_GATEWAY:
            notices.append(f"`{host}` leads to the cell's gateway, not the host, so only `egress.allow` can open it")
            continue
        try:
            ipaddress.ip_address(address)
        except ValueError:
            raise InputError(
                f"`extra_hosts` maps `{host}` to `{address}`, but that is not an address.",
                f"Give an address, or add `{host}` to the `aliases` of the service that answers for it.",
            ) from None
    return {host: address for host, address in service.extra_hosts.items() if address != _HOST_GATEWAY}
