"""The disks that were kept of ended cells."""

from typing import Any

from stockade.wire.cells import CellEnded, CellOpened
from stockade.wire.message import LeaseRequest, Reply, Request


class KeptRow(Reply):
    cell: str
    run: str
    uid: int
    task: str
    sample: str | None
    epoch: int | None
    isolation: str
    services: list[str]
    disk_bytes: int
    expires: str


class KeptRows(Reply):
    kept: list[KeptRow]


class ListKept(Request[KeptRows]):
    """The caller's own. Root sees everyone's."""


class RemoveKept(Request[KeptRows]):
    """That cell's, or else all of the caller's own. The reply lists what went."""

    cell: str | None = None


class FoundKept(Reply):
    row: KeptRow | None = None
    policy: dict[str, Any] | None = None  # of the run in which it can be opened
    whole: bool = True


class FindKept(Request[FoundKept]):
    cell: str


class OpenKept(LeaseRequest[CellOpened, CellEnded]):
    """As `OpenCell`, but the new cell starts with the files that `cell` ended with."""

    run: str
    cell: str
