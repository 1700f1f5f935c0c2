"""A cell's addresses, in the forms that the engine, the services and the gateway take."""

from collections.abc import Iterator
from ipaddress import IPv6Address, IPv6Network

from stockade.engine.framing import Message
from stockade.engine.network import GATEWAY
from stockade.spec.cell.cell import CellSpec, Service
from stockade.spec.cell.subnets import assign_addresses, choose_subnets, own_name_servers


class Addresses:
    def __init__(self, spec: CellSpec) -> None:
        self._spec = spec
        self._index = {name: index for index, name in enumerate(spec.networks)}
        self._subnets = choose_subnets(spec)
        self._addresses = assign_addresses(spec, self._subnets)

    @property
    def internal_subnets(self) -> list[str]:
        internal = [name for name, network in self._spec.networks.items() if network.internal]
        return [str(subnet) for name in internal for subnet in (self._subnets[name], self._subnet6(name))]

    def networks(self) -> list[Message]:
        return [
            {
                "bridge": f"br{index}",
                "mac": f"02:53:00:00:00:{index:02x}",
                "routers": [
                    f"{self._subnets[name][1]}/{self._subnets[name].prefixlen}",
                    f"{self._subnet6(name)[1]}/64",
                ],
                "ports": [
                    {
                        "name": self._port(service, name),
                        "ip": str(self._addresses[service.name, name]),
                        "ip6": str(self._address6(service, name)),
                    }
                    for service in self._spec.services
                    if (service.name, name) in self._addresses
                ],
            }
            for name, index in self._index.items()
        ]

    def links(self, service: Service) -> list[Message]:
        """A network that leads out comes first, since the first one carries the default route."""
        names = sorted((each.network for each in service.networks), key=lambda name: self._spec.networks[name].internal)
        return [
            {
                "bridge": f"br{self._index[name]}",
                "port": self._port(service, name),
                "addresses": [
                    f"{self._addresses[service.name, name]}/{self._subnets[name].prefixlen}",
                    f"{self._address6(service, name)}/64",
                ],
                "routers": [str(self._subnets[name][1]), str(self._subnet6(name)[1])],
            }
            for name in names
        ]

    def hosts_file(self, service: Service) -> str:
        """A service knows by name those with which it shares a network."""
        lines = ["127.0.0.1\tlocalhost", "::1\tlocalhost ip6-localhost ip6-loopback"]
        lines += [f"{address}\t{name}" for name, address in service.extra_hosts.items()]
        lines += [f"{address}\t{' '.join(names)}" for address, names in self._neighbours(service)]
        if not service.networks:
            lines.append(f"127.0.1.1\t{service.hostname or service.name}")
        return "\n".join([*lines, ""])

    def resolver_file(self, service: Service) -> str:
        asked = service.resolver
        lines = [f"nameserver {server}" for server in own_name_servers(self._spec, service) or GATEWAY[:1]]
        settings = {"search": asked.search, "options": asked.options}
        lines += [f"{key} {' '.join(values)}" for key, values in settings.items() if values]
        return "\n".join([*lines, ""])

    def neighbours(self) -> dict[str, dict[str, str]]:
        """For each address from which a service can ask, the names that it knows and the first address of each."""
        known: dict[str, dict[str, str]] = {}
        for service in self._spec.services:
            found = reversed(list(self._neighbours(service)))
            table = {name.lower(): address for address, names in found for name in names}
            known |= {str(self._addresses[service.name, each.network]): table for each in service.networks}
        return known

    def _neighbours(self, service: Service) -> Iterator[tuple[str, list[str]]]:
        shared = {each.network for each in service.networks}
        for other in self._spec.services:
            for each in other.networks:
                if each.network in shared:
                    host = other.hostname or other.name
                    full = [f"{host}.{other.domain}"] if other.domain else []
                    linked = [alias for alias, target in service.links.items() if target == other.name]
                    names = dict.fromkeys([*full, host, other.name, *each.aliases, *linked])
                    yield str(self._addresses[other.name, each.network]), list(names)

    def _port(self, service: Service, name: str) -> str:
        """The name of the bridge's end of a service's link."""
        return f"br{self._index[name]}s{self._spec.services.index(service)}"

    def _address6(self, service: Service, name: str) -> IPv6Address:
        return self._subnet6(name)[2 + self._spec.services.index(service)]

    def _subnet6(self, name: str) -> IPv6Network:
        return IPv6Network(f"fd53:7ade:0:{self._index[name] + 1:x}::/64")
