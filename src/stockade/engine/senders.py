"""Makes the source of every packet that leaves a cell's networks true.

A service with raw sockets writes whatever source it likes, and the gateway grants and records by source. Only the
bridge's port says who really sent a frame, so there the sender's own address is written over any other. Dropping such
a packet would hide the attempt. Frames between neighbours are left alone, as under Docker.
"""

import subprocess

from stockade.engine.framing import Message
from stockade.engine.streams import EngineError


def stamp(networks: list[Message]) -> None:
    """Call it in the hub's namespace. Ports are matched by name, so they need not exist yet."""
    if ports := [port for network in networks for port in network["ports"]]:
        done = subprocess.run(["nft", "-f", "-"], input=_ruleset(ports).encode(), capture_output=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace")[:300]
            raise EngineError(f"the cell's network could not be made. Has the kernel CONFIG_NF_TABLES_BRIDGE? {said}")


def _ruleset(ports: list[Message]) -> str:
    # Linux unwraps tags for VLAN 0, behind which a packet is not where a rule looks for it. So no tagged frame passes.
    rules = [
        f'iifname "{port["name"]}" ether type {family} {action} accept'
        for port in ports
        for family in ("ip", "ip6")
        for action in (f"{family} saddr {port[family]}", f"{family} saddr set {port[family]}")
    ]
    # No port of a cell's has such a name. Those of a Docker that root runs in a microVM's guest do.
    rules.append('iifname "veth*" accept')
    chain = ["type filter hook input priority filter; policy drop;", *rules, "ether type arp accept"]
    return "\n".join(["table bridge stockade {", "chain to_router {", *chain, "}", "}", ""])
