"""Answers a cell's DNS queries from the policy and its services' names. No query is ever forwarded."""

import re
import struct
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from stockade.gateway.rules import POOL, Refusal
from stockade.spec.names import host_name

A, SRV = 1, 33
NO_ERROR, FORMAT_ERROR, NO_SUCH_NAME = 0, 1, 3
MAX_QUERY_BYTES = 1232
MAX_NAMES = 60_000

_HEADER = struct.Struct("!6H")
_TYPES = {1: "A", 2: "NS", 5: "CNAME", 12: "PTR", 15: "MX", 16: "TXT", 28: "AAAA", 33: "SRV", 65: "HTTPS", 255: "ANY"}


class Question(NamedTuple):
    labels: tuple[bytes, ...]
    type: int
    wire: bytes

    @property
    def text(self) -> str:
        return b".".join(self.labels).decode("ascii", "surrogateescape")

    @property
    def name(self) -> str | None:
        """The host that is asked about. apt looks for an SRV record before each host; that is no new destination."""
        if any(b"." in label for label in self.labels):
            return None
        return host_name(re.sub(r"^_https?\._tcp\.", "", self.text) if self.type == SRV else self.text)

    def address_in(self, names: Mapping[str, str]) -> bytes | None:
        """A service's name need not be a host name: it may hold an underscore."""
        if any(b"." in label for label in self.labels) or (address := names.get(self.text.lower())) is None:
            return None
        return IPv4Address(address).packed

    @property
    def type_name(self) -> str:
        return _TYPES.get(self.type, f"TYPE{self.type}")


def parse_query(packet: bytes) -> Question:
    """The single question of a plain query. What follows it, such as EDNS options, is never read."""
    if not _HEADER.size < len(packet) <= MAX_QUERY_BYTES:
        raise Refusal("a DNS query that is too short or too long")
    _, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & 0xF800 or questions != 1:
        raise Refusal("not a DNS query with one question")
    labels, offset = [], _HEADER.size
    while length := packet[offset]:
        labels.append(packet[offset + 1 : offset + 1 + length])
        offset += 1 + length
        if length > 63 or offset >= min(len(packet), _HEADER.size + 255):
            raise Refusal("a malformed name in a DNS query")
    if packet[offset + 3 : offset + 5] != b"\x00\x01":
        raise Refusal("a DNS query that is cut short or not of class IN")
    return Question(tuple(labels), int.from_bytes(packet[offset + 1 : offset + 3]), packet[_HEADER.size : offset + 5])


def reply(query: bytes, code: int, question: Question | None = None, address: bytes | None = None) -> bytes:
    recursion_desired = int.from_bytes(query[2:4]) & 0x0100
    counts = (question is not None, address is not None, 0, 0)
    header = _HEADER.pack(int.from_bytes(query[:2]), 0x8480 | recursion_desired | code, *counts)
    answer = struct.pack("!HHHIH", 0xC000 | _HEADER.size, A, 1, 60, 4) + address if address else b""
    return header + (question.wire if question else b"") + answer


class StandIns:
    """Gives each name an address of its own for the cell's life, so that a connection's address says its name."""

    def __init__(self) -> None:
        self._pool = IPv4Network(POOL)
        self._addresses: dict[str, bytes] = {}
        self.names: dict[str, str] = {}

    def address(self, name: str) -> bytes:
        if name not in self._addresses:
            if len(self._addresses) >= MAX_NAMES:
                raise Refusal(f"more than {MAX_NAMES} different names")
            address = self._pool[len(self._addresses) + 2]
            self._addresses[name], self.names[str(address)] = address.packed, name
        return self._addresses[name]
