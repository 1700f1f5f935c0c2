"""A place where the probe program runs. Questions that are asked together travel in one command."""

import asyncio
import base64
import os
import re
import subprocess
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import Base64Bytes

from stockade.assure.outcome import GapError
from stockade.client.jobs import Asker, job_on
from stockade.client.remote import Remote
from stockade.client.transport import image_place
from stockade.spec.document import Frozen
from stockade.spec.home import Home
from stockade.tools.compiler import compiled

COMMAND_TIMEOUT_S = 300
_GATHER_S = 0.03
_LINE = re.compile(r"^(\d{1,6})\t(\d{1,4})\t([0-9a-f]*)\n", re.MULTILINE)


class _Program(Frozen):
    content: Base64Bytes


def probe_program() -> Path:
    return compiled("probe", Path(__file__).with_name("program"), Home.from_environment())


async def program_for_cells() -> bytes:
    """As the cells' host compiled it. It is never run here."""
    if isinstance(remote := await image_place(), Remote):
        async with job_on(remote, "program") as job:
            return (await job.receive(_Program)).content
    return (await asyncio.to_thread(probe_program)).read_bytes()


async def serve_program(asker: Asker) -> None:
    asker.answer(_Program(content=base64.b64encode(await program_for_cells())))


@dataclass(frozen=True)
class Entry:
    mode: int
    device: tuple[int, int]
    changed: int
    name: str


@dataclass(frozen=True)
class Answer:
    error: int
    data: bytes

    @property
    def ok(self) -> bool:
        return not self.error

    @property
    def text(self) -> str:
        return os.fsdecode(self.data)

    @property
    def reason(self) -> str:
        return os.strerror(self.error).lower()

    @property
    def entries(self) -> list[Entry]:
        rows = [row.split(" ", 4) for row in self.text.split("\0")[:-1]]
        return [Entry(int(mode), (int(major), int(minor)), int(time), name) for mode, major, minor, time, name in rows]


class ProbeRunner:
    """`run` gives the program its input and returns its output."""

    def __init__(self, name: str, run: Callable[[bytes], Awaitable[str]]) -> None:
        self.name = name
        self._run = run
        self._waiting: dict[str, asyncio.Future[Answer | Exception]] = {}
        self._sender: asyncio.Task[None] | None = None

    async def ask(self, operation: str, *arguments: str | bytes | int) -> Answer:
        encoded = [(value if isinstance(value, bytes) else os.fsencode(str(value))).hex() for value in arguments]
        question = "\t".join([operation, *encoded])
        future = self._waiting.setdefault(question, asyncio.get_running_loop().create_future())
        if not self._sender or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        answer = await asyncio.shield(future)
        if isinstance(answer, Exception):
            raise GapError(f"No answer to `{operation}` from {self.name}: {str(answer) or repr(answer)}") from answer
        return answer

    async def ask_each(self, operation: str, subjects: list[str], *arguments: str | int) -> dict[str, Answer]:
        answers = await asyncio.gather(*(self.ask(operation, subject, *arguments) for subject in subjects))
        return dict(zip(subjects, answers, strict=True))

    async def _send(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHER_S)
            batch, self._waiting = self._waiting, {}
            answers = {}
            fault: Exception = GapError("the program ended without one.")
            try:
                script = "".join(f"{number}\t{question}\n" for number, question in enumerate(batch))
                for number, error, data in _LINE.findall(await self._run(script.encode())):
                    answers[int(number)] = Answer(int(error), bytes.fromhex(data))
            except Exception as error:  # whatever a provider raises, these questions stay unanswered
                fault = error
            for number, future in enumerate(batch.values()):
                future.set_result(answers.get(number, fault))


def run_here(program: Path, script: bytes, network: int | None) -> str:
    """Run the program on this host, in the network namespace that plays the host's."""
    from stockade.engine import linux  # here, since a client on another system imports this module too

    def run() -> str:
        return subprocess.run([program], input=script, capture_output=True, timeout=60, env={}).stdout.decode()

    return run() if network is None else linux.in_network(network, run)


def this_host(program: Path, network: int | None) -> ProbeRunner:
    return ProbeRunner("the host", lambda script: asyncio.to_thread(run_here, program, script, network))
