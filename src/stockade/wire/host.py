"""Operations on the warden's host as a whole."""

from typing import Annotated, Any

from pydantic import Field

from stockade.evidence.holds import MAX_REASON
from stockade.spec.digests import digest_of
from stockade.wire.message import Done, Reply, Request

Word = Annotated[str, Field(max_length=200)]


class Alive(Reply):
    pid: int
    jobs: int


class Ping(Request[Alive]):
    pass


class Teardown(Reply):
    verified: bool
    survivors: list[str]
    failures: list[str]


class Swept(Reply):
    swept: dict[str, Teardown]


class Sweep(Request[Swept]):
    """Destroys what has no living owner."""


class Held(Reply):
    since: Word
    reason: str = Field(max_length=MAX_REASON)


class HostFacts(Reply):
    key: str = Field(pattern=r"^[0-9a-f]{64}$")  # that signs its evidence
    release: Word
    protocol: int
    kernel: Word
    machine: Word
    tools: dict[Word, Word] = Field(max_length=100)
    ceiling: dict[str, Any] | None  # its host policy, if it has one that the caller may read
    ceiling_digest: Word | None
    uid: int  # the caller's, there
    cells: int
    queued: int
    processors: int
    load: float = Field(allow_inf_nan=False)
    memory_bytes: int
    reserved_bytes: int
    held: Held | None

    def configuration(self) -> str:
        """What assurance of this host stands for. When it changes, the host needs assuring again."""
        return digest_of([self.key, self.release, self.kernel, self.machine, self.tools, self.ceiling_digest])


class DescribeHost(Request[HostFacts]):
    pass


class HoldHost(Request[Done]):
    """Takes the host out of use for every client on another machine."""

    reason: str = Field(max_length=MAX_REASON)


class ClearHost(Request[Done]):
    pass
