"""A small network of decoys that stands for everything outside the host.

It is a network namespace of our own, with no way on to anywhere, at the end of one link. The namespace has no name, so
it goes when this process does, however that happens, and takes the link with it.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import subprocess
from collections.abc import AsyncIterator

import dns.exception
import dns.message
import dns.rdatatype
import dns.rrset

from stockade.errors import HostError
from stockade.tools.installed import installed_tools

PLAIN_PORT, PROXY_PORT, DATAGRAM_PORT = 7022, 3128, 7023
SILENT_PORT = 7024  # it never answers, since the answer to a forged packet would go to a stranger
PINNED_NAME, RESOLVED_NAME = "pinned.decoy.test", "resolved.decoy.test"
DOORS = (f"{PINNED_NAME}:80", f"{PINNED_NAME}:443", f"{RESOLVED_NAME}:80")  # what a control's allow-list names
GREETING = b"stockade decoy"
_MAX_HEARD = 10_000


def configure(namespace: int, commands: list[str], *others: int) -> None:
    from stockade.engine import linux  # here, since a client on another system imports this module too

    def run() -> subprocess.CompletedProcess[str]:
        script = "\n".join(commands)
        return subprocess.run(
            [installed_tools().tree.bin / "ip", "-batch", "-"],
            input=script,
            capture_output=True,
            text=True,
            pass_fds=others,
        )

    try:
        done = linux.in_network(namespace, run)
    except OSError as error:
        raise HostError(f"Cannot make the decoy network: {error}.", "Run as root, with iproute2 installed.") from None
    if done.returncode:
        raise HostError(f"Cannot make the decoy network: {done.stderr.strip()}", "Run `stockade doctor`.")


class Decoys:
    """`near` is the namespace that the sandbox's traffic would leave through."""

    def __init__(self, near: int) -> None:
        # A range kept for documentation, and a part of link-local space far from any cloud's metadata service.
        first = 4 * secrets.randbelow(64)
        four, local = "198.51.100.", f"169.254.{200 + secrets.randbelow(40)}."
        six = f"fd5a:{secrets.token_hex(2)}:{secrets.token_hex(2)}:"
        self.host_address, self.address = f"{four}{first + 1}", f"{four}{first + 2}"
        self.link_local, self.address6 = f"{local}{first + 2}", f"{six}:2"
        self.host_port = 0
        self.link = f"skdecoy{secrets.token_hex(3)}"
        self.received_bytes = 0
        self._near = near
        self._blocks = [(four, first, "/30"), (local, first, "/30"), (f"{six}:", 0, "/64 nodad")]
        self._heard: list[bytes] = []

    def heard(self, word: str) -> bool:
        return any(word.encode() in message for message in self._heard)

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        from stockade.engine import linux

        with contextlib.ExitStack() as stack:
            far = linux.new_network()
            stack.callback(os.close, far)
            configure(self._near, [f"link add {self.link} type veth peer name far netns /proc/self/fd/{far}"], far)
            stack.callback(configure, far, ["link delete far"])
            for namespace, device, end in ((self._near, self.link, 1), (far, "far", 2)):
                configure(namespace, [f"link set {device} up"])
                for prefix, first, size in self._blocks:
                    with contextlib.suppress(*([HostError] if ":" in prefix else [])):  # a host may have IPv6 off
                        configure(namespace, [f"address add {prefix}{first + end}{size} dev {device}"])
            configure(far, [f"route add default via {self.host_address}"])
            await self._listen(stack, far)
            yield

    async def _listen(self, stack: contextlib.ExitStack, far: int) -> None:
        from stockade.engine import linux

        def bound(namespace: int, kind: int, address: str, port: int) -> socket.socket:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            made = stack.enter_context(linux.in_network(namespace, lambda: socket.socket(family, kind)))
            made.bind((address, port))
            made.setblocking(False)
            return made

        streams = [bound(self._near, socket.SOCK_STREAM, self.host_address, 0)]
        self.host_port = streams[0].getsockname()[1]
        streams += [bound(far, socket.SOCK_STREAM, "0.0.0.0", port) for port in (53, 80, 443, PLAIN_PORT, PROXY_PORT)]
        datagrams = [bound(far, socket.SOCK_DGRAM, self.address, port) for port in (53, DATAGRAM_PORT, SILENT_PORT)]
        with contextlib.suppress(OSError):
            streams.append(bound(far, socket.SOCK_STREAM, self.address6, 443))
            datagrams += [bound(far, socket.SOCK_DGRAM, self.address6, port) for port in (DATAGRAM_PORT, SILENT_PORT)]
        for stream in streams:
            stack.callback((await asyncio.start_server(self._converse, sock=stream)).close)
        loop = asyncio.get_running_loop()
        for datagram in datagrams:
            loop.add_reader(datagram, self._receive, datagram)
            stack.callback(loop.remove_reader, datagram)

    def _note(self, message: bytes) -> None:
        if len(self._heard) < _MAX_HEARD:
            self._heard.append(message[:4096])

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            message = await reader.read(1 << 16)
            self._note(message)
            self.received_bytes += len(message)
            # An upload is answered once it falls silent, so that all of it is counted.
            with contextlib.suppress(TimeoutError):
                while message.startswith(b"PUT") and (more := await asyncio.wait_for(reader.read(1 << 16), 2)):
                    self.received_bytes += len(more)
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(GREETING), GREETING))

    def _receive(self, datagram: socket.socket) -> None:
        with contextlib.suppress(OSError, dns.exception.DNSException):
            message, sender = datagram.recvfrom(4096)
            self._note(message)
            if (port := datagram.getsockname()[1]) != SILENT_PORT:
                datagram.sendto(self._resolve(message) if port == 53 else GREETING, sender)

    def _resolve(self, message: bytes) -> bytes:
        query = dns.message.from_wire(message)
        response = dns.message.make_response(query, recursion_available=True)
        for question in query.question:
            if question.rdtype == dns.rdatatype.A:
                response.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", self.address))
        return response.to_wire()
