"""A warden on another host, which is reached through the standard streams of one command."""

import abc
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from stockade.errors import HostError, InputError
from stockade.spec.hosts import Address
from stockade.spec.quantities import Duration
from stockade.wire.version import LONGEST_LEASE_S, SHORTEST_LEASE_S

LEASE_VARIABLE = "STOCKADE_LEASE"
RELAY = ("stockade", "serve", "--stdio")  # what runs at the far end
_LEASE_S = 60.0
_EXIT_PATIENCE_S = 5


@dataclass(frozen=True)
class Remote(abc.ABC):
    """One way to one warden. Equal values share a connection.

    Several may have the same `name`, as streams that end at the same warden do.
    """

    address: Address

    @property
    def name(self) -> str:
        """The host's. Its pinned key and the copies of its evidence are kept under this."""
        return self.address.name

    def __str__(self) -> str:
        """As STOCKADE_HOST would name it."""
        return str(self.address)

    @abc.abstractmethod
    async def command(self) -> list[str]:
        """Its standard streams must be those of `RELAY` on the host."""

    @abc.abstractmethod
    def environment(self) -> Mapping[str, str]:
        """The command's. The caller's own holds model keys."""

    @abc.abstractmethod
    def failure(self, status: int, said: str) -> HostError:
        """The command has ended before the warden's greeting. `said` is its standard error, and not believed."""


class Carrier:
    """The running command. Its errors are read only at its end, so a host that floods them stalls only itself."""

    def __init__(self, remote: Remote, argv: list[str]) -> None:
        self._remote, pipe = remote, subprocess.PIPE
        try:
            # In a session of its own, so that Ctrl-C leaves the link up for the clean-up that follows it.
            self._process = subprocess.Popen(
                argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, env=remote.environment(), start_new_session=True
            )
        except OSError as error:
            fix = f"Install `{argv[0]}`, or put it on PATH."
            raise HostError(f"{remote.name} needs `{argv[0]}`: {error.strerror}.", fix) from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._pipes = self._process.stdout, self._process.stdin, self._process.stderr
        self.incoming, self.outgoing, self._errors = (each.fileno() for each in self._pipes)
        os.set_blocking(self._errors, False)

    def failure(self) -> HostError | None:
        """Why its output has ended. None if the warden merely hung up. It may wait, so call it in a thread."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_PATIENCE_S)
        if not (status := self._process.returncode):
            return None
        said = b""
        with contextlib.suppress(BlockingIOError):
            said = os.read(self._errors, 1 << 16)
        return self._remote.failure(status, " ".join(said.decode(errors="replace").split())[-1000:])

    def close(self) -> None:
        """Left to end by itself, it would wait for a link that may be cut."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for each in self._pipes:
            each.close()


def lease_seconds() -> float:
    """How long either end of a link may be silent before the other gives it up."""
    if not (stated := os.environ.get(LEASE_VARIABLE, "").strip()):
        return _LEASE_S
    with contextlib.suppress(ValidationError):
        if SHORTEST_LEASE_S <= (seconds := float(TypeAdapter(Duration).validate_python(stated))) <= LONGEST_LEASE_S:
            return seconds
    raise InputError(f"{LEASE_VARIABLE}: {stated[:50]!r} is not a time from 2s to 1h.", "Write one such as 90s or 5m.")
