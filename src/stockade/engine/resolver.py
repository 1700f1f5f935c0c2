"""Under runc, makes Docker's resolver, at 127.0.0.11, another name for the gateway's. A fix does so in gVisor."""

import subprocess
from pathlib import Path

from stockade.engine.network import GATEWAY

# A packet from the loopback can leave only with `route_localnet`, which would also let a neighbour's packets in.
_RULES = f"""table ip resolver {{
  chain question {{
    type nat hook output priority -100;
    ip daddr 127.0.0.11 meta l4proto {{ tcp, udp }} th dport 53 dnat to {GATEWAY[0]}
  }}
  chain sender {{ type nat hook postrouting priority 100; ip saddr 127.0.0.0/8 ip daddr {GATEWAY[0]} masquerade; }}
  chain guard {{
    type filter hook prerouting priority raw;
    iif != lo ip daddr 127.0.0.0/8 drop
    iif != lo ip saddr 127.0.0.0/8 drop
  }}
}}
"""


def answer_as_docker() -> None:
    """Call it in the service's namespace, once that has its links. A kernel with no NAT goes without."""
    if not subprocess.run(["nft", "-f", "-"], input=_RULES.encode(), capture_output=True).returncode:
        Path("/proc/sys/net/ipv4/conf/eth0/route_localnet").write_text("1")
