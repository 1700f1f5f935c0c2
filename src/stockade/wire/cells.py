"""Opening a cell, and the commands and file transfers in it."""

from typing import Annotated

from pydantic import AfterValidator, Field

from stockade.spec.cell.cell import CellSpec, Labels
from stockade.spec.policy.microvm import Isolation
from stockade.wire.accounts import Facts, Summary
from stockade.wire.message import Answer, Done, LeaseRequest, Reply, Request, Seconds
from stockade.wire.notes import WindowSize


def _whole(text: str) -> str:
    if "\0" in text:
        raise ValueError("embedded null byte")
    text.encode(errors="surrogateescape")  # what no bytes can stand for is refused here, as a ValueError
    return text


Text = Annotated[str, AfterValidator(_whole)]


class CellOpened(Reply):
    cell: str = Field(pattern=r"^[0-9a-f]{12}$")
    isolation: Isolation
    facts: Facts  # as in the `cell.start` event


class CellEnded(Reply):
    summary: Summary  # as in the `cell.end` event, with the facts and the chain's head


class OpenCell(LeaseRequest[CellOpened, CellEnded]):
    """The body is a tar of the cell's copies, if it has any. The reply comes once the cell is destroyed."""

    run: str
    spec: CellSpec
    labels: Labels = Field(default_factory=Labels)
    keep: bool = False  # its disk, even if it fails to start


class InCell(Request[Answer]):
    cell: str


class CloseCell(InCell[Done]):
    keep: bool = False  # its disk
    fault: str | None = Field(None, max_length=500)  # why it ends before its work has


class InService(InCell[Answer]):
    service: str | None = None
    user: Text | None = None


class Exited(Reply):
    status: int


class Exec(InService[Exited]):
    """With `input`, the body is the command's input."""

    command: list[Text] = Field(min_length=1)
    cwd: Text | None = None
    env: list[tuple[Text, Text]] = Field(default_factory=list)  # a key in JSON could not hold every byte
    timeout_s: float | None = Field(None, ge=0, lt=1e9)
    input: bool = False
    attached: bool = False  # to the client's own streams, which then set its pace
    terminal: WindowSize | None = None


class ReadFile(InService[Done]):
    path: Text
    limit: int = Field(ge=0, lt=2**62)


class WriteFile(InService[Done]):
    path: Text
    mode: int | None = Field(None, ge=0, le=0o7777)


class CellRow(Reply):
    cell: str
    run: str
    task: str
    sample: str | None
    epoch: int | None
    state: str


class LiveCell(CellRow):
    uid: int
    isolation: str
    services: list[str]
    age_seconds: Seconds
    memory_bytes: int
    cpu_seconds: float
    disk_bytes: int


class LiveCells(Reply):
    cells: list[LiveCell]
    queued: int


class ListCells(Request[LiveCells]):
    pass
