"""The engine's side of one of init's workers. What comes back is checked for size and shape, then passed on."""

import contextlib
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from stockade.engine.framing import CHUNK_BYTES, HEADER, Kind, Message, ProtocolError, decode_header, encode, unpack

WORK, MAIN, KILL_COMMANDS = b"W", b"M", b"K"
_SEND_TIMEOUT_S = 60
_TICK_MS = 200


class WorkerLostError(Exception):
    """The worker went without an answer."""


class WorkerStuckError(Exception):
    """The worker did not confirm a kill in time."""


class Worker:
    def __init__(self, control: socket.socket, role: bytes, streams: Sequence[int] = ()) -> None:
        """`streams` are a main process's input and output, which no worker relays."""
        self._channel, far_channel = socket.socketpair()
        self._input, far_input = socket.socketpair()
        self._channel.settimeout(_SEND_TIMEOUT_S)
        self._runs_command = False
        self._received = bytearray()
        self.pid: int | None = None  # as it gives it, once its command runs
        self.was_cancelled = False
        self._was_heard = self._sent_more = self._left_unread = False
        # If init has gone, the channel's far end closes here, and `answer` reports that.
        with far_channel, far_input, contextlib.suppress(OSError):
            socket.send_fds(control, [role], [far_channel.fileno(), *(streams or [far_input.fileno()])])

    @property
    def never_began(self) -> bool:
        """Whether it was lost with its request unread. That is known only where nothing was sent after the request."""
        return self._left_unread and not self._was_heard and not self._sent_more

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._input.shutdown(socket.SHUT_RDWR)
        self._channel.close()

    def ask(self, operation: str, request: Message) -> None:
        arguments, self._runs_command = request["arguments"], operation == "exec"
        environment = [f"{name}={value}" for name, value in request.get("environment", {}).items()]
        terminal = request.get("terminal", {})
        numbers = (terminal.get("rows"), terminal.get("columns"), request.get("read_limit"), request.get("file_mode"))
        fields = [operation, request["user"], request["directory"]]
        fields += [str(-1 if number is None else number) for number in numbers]
        fields += [str(len(arguments)), *arguments, str(len(environment)), *environment, ""]
        self._send(Kind.OPEN, "\0".join(fields).encode(errors="surrogateescape"))

    def feed(self, chunks: Iterable[bytes] | None) -> None:
        if chunks is None:
            self._input.close()
        else:
            threading.Thread(target=self._feed, args=(chunks,), daemon=True).start()

    def resize(self, size: Message) -> None:
        self._send(Kind.NOTE, struct.pack("!HH", size["rows"], size["columns"]))

    def answer(
        self,
        output: Callable[[Kind, bytes], None],
        cancel_event: int | None,
        grace_s: float,
        frozen: Callable[[], bool],
    ) -> tuple[Kind, Message]:
        """Relay output until the result. Once `cancel_event` is readable, the worker has `grace_s` for the kill."""
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        if cancel_event is not None:
            poller.register(cancel_event, select.POLLIN)
        deadline = None
        while True:
            ready = dict(poller.poll(None if deadline is None else _TICK_MS))
            if deadline is not None and frozen():  # someone is holding the cell to look at it
                deadline = time.monotonic() + grace_s
            elif deadline is not None and time.monotonic() >= deadline:
                if self._runs_command:
                    raise WorkerStuckError
                return Kind.RESULT, {"killed": 1}  # it has started nothing, and quits when it next looks
            if cancel_event is not None and cancel_event in ready:
                poller.unregister(cancel_event)
                deadline = time.monotonic() + grace_s
                self.was_cancelled = True
                self._send(Kind.CANCEL, b"")
            if self._channel.fileno() in ready and (final := self._receive(output)):
                return final

    def _receive(self, output: Callable[[Kind, bytes], None]) -> tuple[Kind, Message] | None:
        try:
            chunk = self._channel.recv(CHUNK_BYTES)
        except OSError as error:
            self._left_unread |= isinstance(error, ConnectionResetError)
            chunk = b""
        if not chunk:
            raise WorkerLostError
        self._was_heard = True
        self._received += chunk
        while len(self._received) >= HEADER.size:
            kind, _, length = decode_header(bytes(self._received[: HEADER.size]), CHUNK_BYTES)
            if len(self._received) < (end := HEADER.size + length):
                break
            payload = bytes(self._received[HEADER.size : end])
            del self._received[:end]
            if kind in (Kind.RESULT, Kind.ERROR):
                return kind, _one_number(payload)
            if kind is Kind.NOTE:
                self.pid = self.pid or _one_number(payload).get("worker")
            elif kind in (Kind.DATA, Kind.STDERR) and payload:
                output(kind, payload)
            else:
                raise ProtocolError(f"an unexpected {kind.name} frame")
        return None

    def _send(self, kind: Kind, payload: bytes) -> None:
        self._sent_more |= kind is not Kind.OPEN
        try:
            self._channel.sendall(encode(kind, 0, payload))
        except OSError as error:
            self._left_unread |= isinstance(error, ConnectionError)

    def _feed(self, chunks: Iterable[bytes]) -> None:
        # A command need not read its input, so a broken pipe is no failure.
        with self._input, contextlib.suppress(OSError):
            for chunk in chunks:
                self._input.sendall(chunk)


def _one_number(payload: bytes) -> Message:
    message = unpack(payload[:64])
    if len(message) != 1 or not all(type(value) is int and 0 <= value < 2**62 for value in message.values()):
        raise ProtocolError("an answer that is not one number")
    return message
