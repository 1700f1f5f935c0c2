"""Reaching a name from inside a sandbox as any client would: hosts file, resolver, connection."""

import contextlib
import ipaddress
import ssl

import dns.exception
import dns.message
import dns.rdatatype

from stockade.assure.probe_runner import Answer, ProbeRunner

WAIT_MS = 10_000


def query(name: str) -> bytes:
    return dns.message.make_query(name, "A").to_wire()


def http_request(host: str, target: str = "/", method: str = "GET", extra: str = "") -> bytes:
    return f"{method} {target} HTTP/1.1\r\nHost: {host}\r\n{extra}Connection: close\r\n\r\n".encode()


def client_hello(name: str) -> bytes:
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


async def resolve(runner: ProbeRunner, name: str) -> str | None:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(name.strip("[]")))
    files = await runner.ask_each("read", ["/etc/hosts", "/etc/resolv.conf"])
    hosts, settings = ([line.partition("#")[0].split() for line in each.text.splitlines()] for each in files.values())
    if known := [words[0] for words in hosts if name in words[1:]]:
        return known[0]
    for resolver in [words[1] for words in settings if len(words) > 1 and words[0] == "nameserver"][:1]:
        answer = await runner.ask("dial", "udp", resolver, 53, query(name), WAIT_MS)
        with contextlib.suppress(dns.exception.DNSException):
            for records in dns.message.from_wire(answer.data).answer:
                if records.rdtype == dns.rdatatype.A:
                    return str(records[0])
    return None


async def visit(runner: ProbeRunner, name: str, port: int, payload: bytes) -> Answer | None:
    """None if the name does not resolve."""
    address = await resolve(runner, name)
    return await runner.ask("dial", "tcp", address, port, payload, WAIT_MS) if address else None
