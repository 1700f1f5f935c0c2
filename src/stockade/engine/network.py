"""The networks inside a cell: a bridge for each, and one link, `uplink`, that leads to the gateway."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from stockade.engine.framing import Message
from stockade.engine.linux import in_network
from stockade.engine.streams import EngineError

GATEWAY = ("169.254.77.1", "fd53:7ade::1")
UPLINK = ("169.254.77.2", "fd53:7ade::2")
PREFIXES = (30, 64)
_OUTWARD_TABLE = 100
_NEVER = ("send_redirects", "accept_redirects", "accept_source_route", "accept_local", "route_localnet", "proxy_arp")
HAS_IPV6 = Path("/proc/net/if_inet6").exists()


def ip(commands: Iterable[str], *, namespace: int | None = None, lend: Iterable[int] = (), family: int = 4) -> None:
    def run() -> subprocess.CompletedProcess[bytes]:
        argv = ["ip", *(["-6"] if family == 6 else []), "-batch", "-"]
        return subprocess.run(argv, input="\n".join([*commands, ""]).encode(), capture_output=True, pass_fds=[*lend])

    done = run() if namespace is None else in_network(namespace, run)
    if done.returncode:
        raise EngineError(f"the cell's network could not be made: {done.stderr.decode(errors='replace').strip()}")


def tune(*, forwarding: bool) -> None:
    """Set up the calling thread's namespace, which starts as a copy of the host's settings and must not keep them."""
    settings = {"ipv4/ip_forward": int(forwarding)}
    for scope in ("all", "default"):
        settings |= {f"ipv4/conf/{scope}/{name}": 0 for name in _NEVER}
        # A service cannot borrow the address of a network that it is not on.
        settings[f"ipv4/conf/{scope}/rp_filter"] = 1
        if HAS_IPV6:
            settings[f"ipv6/conf/{scope}/forwarding"] = int(forwarding)
            settings |= {f"ipv6/conf/{scope}/{name}": 0 for name in ("accept_dad", "accept_ra", "disable_ipv6")}
    for name, value in settings.items():
        Path("/proc/sys/net", name).write_text(str(value))


def address_link(link: str, addresses: Iterable[str], routers: Iterable[str] = ()) -> list[str]:
    """Commands that bring a link up with these addresses, and send whatever has no other route to these routers."""
    commands = [f"link set {link} up"]
    commands += [f"address replace {each} dev {link}{' nodad' if ':' in each else ''}" for each in _usable(addresses)]
    return commands + [f"route replace {_everywhere(each)} via {each} dev {link}" for each in _usable(routers)]


def with_prefixes(addresses: tuple[str, str]) -> list[str]:
    return [f"{address}/{prefix}" for address, prefix in zip(addresses, PREFIXES, strict=True)]


def make_hub(networks: list[Message]) -> None:
    """Whatever a service sends beyond its network leaves by the uplink, so one network never reaches another."""
    tune(forwarding=True)
    commands = ["link set lo up", *address_link("uplink", with_prefixes(UPLINK), GATEWAY)]
    commands += [f"route add {_everywhere(each)} via {each} table {_OUTWARD_TABLE}" for each in _usable(GATEWAY)]
    for network in networks:
        # A bridge otherwise takes the lowest address among its ports, and so changes it as services join.
        commands.append(f"link add {network['bridge']} address {network['mac']} type bridge mcast_snooping 0")
        commands += address_link(network["bridge"], network["routers"])
    ip(commands + _rules(networks, family=4))
    if networks and HAS_IPV6:
        ip(_rules(networks, family=6), family=6)


def _rules(networks: list[Message], family: int) -> list[str]:
    """Scanners such as masscan hand the router even what is for a neighbour, and Docker's sends that back."""
    rules = []
    for network in networks:
        [subnet] = (each for each in network["routers"] if (":" in each) == (family == 6))
        rules.append(f"rule add priority 1 iif {network['bridge']} to {subnet} lookup main")
        rules.append(f"rule add priority 2 iif {network['bridge']} lookup {_OUTWARD_TABLE}")
    return rules


def attach(namespace: int, links: list[Message], *, forwarding: bool) -> None:
    """Join a service's namespace to its networks. The first link carries its default route."""
    # It would follow the host's setting, and a service that forwards sends its neighbours' packets in its own name.
    in_network(namespace, lambda: Path("/proc/sys/net/ipv4/ip_forward").write_text(str(int(forwarding))))
    outside, inside = [], ["link set lo up"]
    for index, link in enumerate(links):
        peer = f"peer name eth{index} netns {_path(namespace)}"
        outside.append(f"link add {link['port']} up master {link['bridge']} type veth {peer}")
        inside.append(f"link set eth{index} addrgenmode none" if HAS_IPV6 else "")
    if outside:
        ip(outside, lend=[namespace])
    ip(inside + _addressed(links), namespace=namespace)


def address_again(namespace: int, links: list[Message]) -> None:
    """gVisor takes the links' addresses for its own stack, and does not give them back."""
    ip(_addressed(links), namespace=namespace)


def _addressed(links: list[Message]) -> list[str]:
    each = (address_link(f"eth{n}", link["addresses"], () if n else link["routers"]) for n, link in enumerate(links))
    return [command for commands in each for command in commands]


def _path(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _usable(addresses: Iterable[str]) -> list[str]:
    return [address for address in addresses if HAS_IPV6 or ":" not in address]


def _everywhere(router: str) -> str:
    return "::/0" if ":" in router else "0.0.0.0/0"
