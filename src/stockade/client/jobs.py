"""The two ends of a job on the cells' host. They speak in lines of JSON, which the warden carries and does not read."""

import base64
import contextlib
import json
import os
import queue
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import IO, Annotated, Any, TypeVar

import anyio
from pydantic import Field, TypeAdapter, ValidationError

from stockade.client.connection import broken, decode
from stockade.client.exchange import Exchange
from stockade.client.known_hosts import meet
from stockade.client.model_keys import KeyScreen
from stockade.client.remote import Remote
from stockade.client.warden import begin
from stockade.engine.framing import CHUNK_BYTES, MAX_MESSAGE_BYTES, ProtocolError
from stockade.errors import InputError, StockadeError
from stockade.wire.failures import Failure
from stockade.wire.jobs import JobName, RunJob
from stockade.wire.message import Done, Reply

T = TypeVar("T")
OnProgress = Callable[[str, int, int], object]  # what is being done, how many steps are finished, and of how many
_Steps = Annotated[int, Field(ge=0, le=1_000_000)]


class _Line(Reply):
    progress: tuple[str, _Steps, _Steps] | None = None
    failure: Failure | None = None
    value: Any = None


class Job:
    """The client's end. Closing it stops the job."""

    def __init__(self, remote: Remote, exchange: Exchange[Done]) -> None:
        self._remote, self._exchange = remote, exchange
        self._unread = bytearray()

    @classmethod
    async def start(cls, remote: Remote, name: JobName) -> "Job":
        await meet(remote)
        return cls(remote, await begin(RunJob(name=name), remote))

    async def send(self, value: object) -> None:
        """Of a model, only what was stated is sent, since a host's ceiling treats a default differently."""
        stated = TypeAdapter(type(value)).dump_python(value, mode="json", exclude_unset=True)
        await self._exchange.send(json.dumps(stated).encode() + b"\n")

    async def send_file(self, pieces: AsyncIterable[bytes] | bytes) -> None:
        screen = KeyScreen(self._remote.name)  # the exchange's own would see only Base64

        async def send(piece: bytes) -> None:
            screen.check(piece)
            for start in range(0, len(piece), CHUNK_BYTES):
                await self.send(base64.b64encode(piece[start : start + CHUNK_BYTES]).decode())

        if isinstance(pieces, bytes):
            await send(pieces)
        else:
            async for piece in pieces:
                await send(piece)
        await self.send("")

    async def receive(self, kind: type[T], on_progress: OnProgress = lambda *_: None) -> T:
        try:
            while (line := decode(_Line, await self._next_line())).progress:
                on_progress(*line.progress)
            if line.failure:
                raise line.failure.model_copy(update={"errno": None}).as_error()
            return TypeAdapter(kind).validate_python(line.value)
        except ValidationError:
            raise broken(ProtocolError(f"a malformed {kind.__name__}")) from None
        except ProtocolError as error:
            raise broken(error) from None

    async def end(self) -> None:
        """Wait until it has cleared up."""
        with contextlib.closing(self), contextlib.suppress(StockadeError), anyio.move_on_after(150, shield=True):
            self._exchange.end()
            await self._exchange.reply()

    def close(self) -> None:
        self._exchange.close()

    async def _next_line(self) -> bytes:
        if b"\n" not in self._unread:
            async with contextlib.aclosing(self._exchange.output()) as output:
                async for _, chunk in output:
                    self._unread += chunk
                    if b"\n" in chunk:
                        break
                    if len(self._unread) > MAX_MESSAGE_BYTES:
                        raise ProtocolError("a job's answer of more than 8 MiB")
                else:
                    await self._exchange.reply()
                    raise ProtocolError("no answer from a job")
        line, _, self._unread = self._unread.partition(b"\n")
        return bytes(line)


@contextlib.asynccontextmanager
async def job_on(remote: Remote, name: JobName) -> AsyncIterator[Job]:
    job = await Job.start(remote, name)
    try:
        yield job
    finally:
        await job.end()


class Asker:
    """The job's end, on its standard streams. `on_gone` is called from another thread once its input has ended."""

    def __init__(self, on_gone: Callable[[], object]) -> None:
        self._output = os.dup(1)
        os.dup2(2, 1)  # so that nothing else that is printed, here or by a child, passes for an answer
        incoming = open(os.dup(0), "rb")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._lines: queue.Queue[bytes] = queue.Queue(16)
        threading.Thread(target=self._listen, args=(incoming, on_gone), daemon=True).start()

    async def receive(self, kind: type[T]) -> T:
        try:
            line = await anyio.to_thread.run_sync(self._lines.get, abandon_on_cancel=True)
            return TypeAdapter(kind).validate_python(json.loads(line))
        except (ValueError, RecursionError):
            fix = "Run the same release of Stockade at both ends."
            raise InputError(f"The host's job could not read its {kind.__name__}.", fix) from None

    async def receive_file(self, file: IO[bytes], limit: int) -> None:
        while piece := await self.receive(str):
            if file.write(base64.b64decode(piece)) and file.tell() > limit:
                raise InputError(f"A file for the host's job is larger than {limit} bytes.")
        file.flush()

    def answer(self, value: object) -> None:
        self._write({"value": TypeAdapter(type(value)).dump_python(value, mode="json")})

    def progress(self, doing: str, done: int, total: int) -> None:
        self._write({"progress": [doing, done, total]})

    def fail(self, error: StockadeError) -> None:
        self._write({"failure": Failure.of(error).as_json()})

    def _write(self, line: dict[str, object]) -> None:
        with contextlib.suppress(BrokenPipeError), open(self._output, "wb", closefd=False) as output:
            output.write(json.dumps(line).encode() + b"\n")

    def _listen(self, incoming: IO[bytes], on_gone: Callable[[], object]) -> None:
        while line := incoming.readline(MAX_MESSAGE_BYTES):
            self._lines.put(line)
        on_gone()
        self._lines.put(b"")  # for a thread that is still waiting, and would keep the process alive
