"""A live cell, from the caller's side."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from stockade.client.kept_evidence import KeptEvidence
from stockade.client.transport import WardenLocation
from stockade.client.warden import Lease, ask
from stockade.errors import CellDiedError, CommandTimeoutError, OutputLimitError, StockadeError
from stockade.spec.quantities import show_size
from stockade.wire.cells import CellEnded, CellOpened, CloseCell, Exec, ReadFile, WriteFile

_CLOSE_TIMEOUT_S = 300


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout: bytes
    stderr: bytes


class _Tail:
    """The last `limit` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self.kept, self.cut, self._limit = bytearray(), False, limit

    def add(self, chunk: bytes) -> None:
        self.kept += chunk
        if len(self.kept) > self._limit:
            del self.kept[: len(self.kept) - self._limit]
            self.cut = True


class Cell:
    """One disposable world. `service` names one of its services; the first is the default.

    `facts` holds its isolation, runtime versions and image digests. Once it is closed, `summary` adds what the warden
    saw and the teardown verdict.
    """

    def __init__(
        self,
        lease: Lease[CellOpened, CellEnded],
        home: WardenLocation,
        services: Sequence[str],
        kept: KeptEvidence | None = None,
    ) -> None:
        self._lease, self._home, self._kept = lease, home, kept
        self.id: str = lease.ready.cell
        self.facts: dict[str, Any] = lease.ready.facts | {"cell": self.id, "isolation": lease.ready.isolation}
        self.services = tuple(services)
        self.summary: dict[str, Any] | None = None

    async def exec(
        self,
        command: Sequence[str],
        *,
        input: bytes | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        service: str | None = None,
        output_limit: int = 10 << 20,
    ) -> Result:
        """Run a command once. A time-out kills all that it started; what it leaves running on success stays."""
        env = dict(env or {})
        _refuse_nul(*command, cwd, user, *env, *env.values())
        stdout, stderr = _Tail(output_limit), _Tail(output_limit)
        asked = Exec(
            cell=self.id,
            service=service,
            user=user,
            command=list(command),
            cwd=cwd,
            env=list(env.items()),
            timeout_s=timeout,
            input=bool(input),
        )
        body = [input] if input else None
        try:
            status = (await ask(asked, home=self._home, body=body, on_data=stdout.add, on_stderr=stderr.add)).status
            if stdout.cut or stderr.cut:
                limit = show_size(output_limit)
                raise OutputLimitError(f"The command wrote more than {limit} and ended with status {status}.")
        except (CommandTimeoutError, OutputLimitError) as error:
            error.output = bytes(stdout.kept + stderr.kept)
            raise
        return Result(status, bytes(stdout.kept), bytes(stderr.kept))

    async def read_file(
        self, path: str, *, user: str | None = None, service: str | None = None, limit: int = 100 << 20
    ) -> bytes:
        _refuse_nul(path, user)
        chunks: list[bytes] = []
        asked = ReadFile(cell=self.id, service=service, user=user, path=path, limit=limit)
        room = limit

        def keep(chunk: bytes) -> None:
            nonlocal room
            if (room := room - len(chunk)) < 0:  # the warden refuses first, if it is honest
                raise OutputLimitError(f"{path} is larger than {show_size(limit)}.")
            chunks.append(chunk)

        await ask(asked, home=self._home, on_data=keep)
        return b"".join(chunks)

    async def write_file(
        self,
        path: str,
        contents: bytes,
        *,
        user: str | None = None,
        service: str | None = None,
        mode: int | None = None,
    ) -> None:
        """Missing parent folders are made."""
        _refuse_nul(path, user)
        asked = WriteFile(cell=self.id, service=service, user=user, path=path, mode=mode)
        await ask(asked, home=self._home, body=[contents])

    def _when_ended(self, listener: Callable[[dict[str, Any] | Exception], object]) -> None:
        """`listener` gets the summary, or the reason why none will come."""
        self._lease.exchange.when_finished(lambda end: listener(end if isinstance(end, Exception) else end.summary))

    async def _ended(self) -> None:
        with contextlib.suppress(StockadeError):
            await self._lease.exchange.reply()

    async def _close(self, keep: bool = False) -> dict[str, Any]:
        """Destroy the cell and return its summary. Cancellation does not interrupt this."""
        try:
            with anyio.fail_after(_CLOSE_TIMEOUT_S, shield=True):
                if self.summary is None:
                    if not self._lease.exchange.finished:  # or the request could start a warden for nothing
                        with contextlib.suppress(CellDiedError):
                            asked = CloseCell(cell=self.id, keep=True) if keep else CloseCell(cell=self.id)
                            await ask(asked, home=self._home)
                    summary = (await self._lease.exchange.reply()).summary | {"cell": self.id}
                    self.summary = await self._kept.account_of(summary) if self._kept else summary
                return self.summary
        finally:
            self._lease.exchange.close()


def _refuse_nul(*texts: str | None) -> None:
    # The same error as from the standard library, which is the one that Inspect knows.
    if any(b"\0" in text.encode(errors="surrogateescape") for text in texts if text):
        raise ValueError("embedded null byte")
