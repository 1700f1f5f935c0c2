"""The gateway's side of a cell's outer network namespace: its sockets, and the kernel's rules.

The namespace has one link, to the cell, so these rules close no path: none exists. They make refusals prompt and seen.
"""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Collection
from pathlib import Path

from stockade.gateway import packets
from stockade.gateway.rules import ADDRESS, ADDRESS6, POOL

_SET_FLAGS, _SET_ADDRESS, _SET_NETMASK = 0x8914, 0x8916, 0x891C
_IP_FREEBIND, _SO_RCVBUFFORCE = 15, 33
_BUFFER_BYTES = 192 << 10
_POOL_LABEL = b"lo:pool"


class Sockets:
    """Make it inside the namespace. The sockets stay there, whichever process holds them."""

    def __init__(self, ports: Collection[int], stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._control = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        # By default the kernel sends one ICMP error a second, and the other refused datagrams would hang.
        for family in ("ipv4/icmp_ratemask", "ipv6/icmp/ratelimit"):
            with contextlib.suppress(FileNotFoundError):  # a host may have no IPv6
                Path("/proc/sys/net", family).write_text("0")
        self._set(_SET_FLAGS, b"lo", struct.pack("H", 1))
        self._open = bool(ports)
        if ports:
            # An address on the loopback makes its whole prefix local, so neither NAT nor connection tracking is needed.
            pool = ipaddress.IPv4Network(POOL)
            for request, address in ((_SET_ADDRESS, pool[1]), (_SET_NETMASK, pool.netmask)):
                self._set(request, _POOL_LABEL, struct.pack("HH4s", socket.AF_INET, 0, address.packed))
        self.refused_packets = stack.enter_context(packets.open_log())
        self.dns_udp = self._bound(socket.SOCK_DGRAM, ADDRESS, 53)
        self.dns_udp.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 20)
        self.dns_tcp = self._bound(socket.SOCK_STREAM, ADDRESS, 53)
        self.listeners = [self._bound(socket.SOCK_STREAM, "", port) for port in sorted(ports)]
        self.all = [self.refused_packets, self.dns_udp, self.dns_tcp, *self.listeners]
        for listener in (self.dns_tcp, *self.listeners):
            # The cell is one hop away, so small buffers cost no speed, and they bound what a stalled reader can pin.
            for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
                listener.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
            listener.listen(256)

    def withdraw_stand_ins(self) -> None:
        """From now on the kernel refuses and logs every packet for an allowed name, on open connections too."""
        if self._open and self._control.fileno() >= 0:
            self._open = False
            self._set(_SET_FLAGS, _POOL_LABEL, struct.pack("H", 0))

    def _set(self, request: int, interface: bytes, value: bytes) -> None:
        fcntl.ioctl(self._control, request, struct.pack("16s24s", interface, value))

    def _bound(self, kind: socket.SocketKind, address: str, port: int) -> socket.socket:
        bound = self._stack.enter_context(socket.socket(type=kind))
        bound.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)  # the link may not have its address yet
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # port 53 may be allowed too
        bound.bind((address, port))
        return bound


def ruleset(ports: Collection[int], internal_subnets: Collection[str]) -> str:
    """Before routing, every packet is either for one of the gateway's sockets, or logged and refused."""
    internal = [ipaddress.ip_network(subnet, strict=False) for subnet in internal_subnets]
    outside = "".join(f" ip saddr != {subnet}" for subnet in internal if subnet.version == 4)
    listed = ", ".join(map(str, sorted(ports)))
    allowed = f"ip daddr {POOL}{outside} tcp dport {{ {listed} }} fib daddr type local accept" if ports else ""
    return f"""
        table inet stockade {{
            chain arriving {{
                type filter hook prerouting priority filter; policy drop;
                iif lo accept
                {allowed}
                ip daddr {ADDRESS} meta l4proto {{ tcp, udp }} th dport 53 accept

                # What a network stack says by itself is no attempt.
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} ip6 hoplimit 255 accept
                icmpv6 type {{ nd-router-solicit, mld-listener-report, mld2-listener-report }} ip6 daddr ff02::/16 drop
                icmpv6 type destination-unreachable ip6 daddr {ADDRESS6} drop
                icmp type destination-unreachable ip daddr {ADDRESS} drop
                tcp flags & rst == rst ip daddr {POOL} drop

                log group {packets.LOG_GROUP}
                meta l4proto tcp reject with tcp reset
                reject with icmpx port-unreachable
            }}
        }}
    """
