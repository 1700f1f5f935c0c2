"""What an operator can do to live cells."""

from pydantic import Field

from stockade.spec.quantities import Duration
from stockade.wire.accounts import Exposure
from stockade.wire.cells import CellRow, InCell
from stockade.wire.host import Teardown
from stockade.wire.message import Answer, Reply, Request
from stockade.wire.runs import Stop


class Order(Request[Answer]):
    """`names` are ids of cells or of runs."""

    names: list[str] = Field(default_factory=list)
    all: bool = False
    reason: str | None = Field(None, max_length=500)
    may_be_over: list[str] = Field(default_factory=list)  # those of `names` that need not be alive


class KilledCell(CellRow):
    teardown: Teardown | None  # None if it has not finished in time

    @property
    def destroyed(self) -> bool:
        return bool(self.teardown and self.teardown.verified)


class Killed(Reply):
    cells: list[KilledCell]


class Kill(Order[Killed]):
    is_cleanup: bool = False  # it comes from Inspect's command, not ours


class ContainedCell(KilledCell):
    isolation: str
    signals: dict[str, int]
    stop: Stop | None
    evidence: str
    exposure: Exposure  # as in the `cell.end` event


class Contained(Reply):
    cells: list[ContainedCell]


class Contain(Order[Contained]):
    """As `Kill`, but each cell's memory and disk are kept for an incident."""


class FrozenCell(CellRow):
    held: bool
    expires_s: float | None
    then: str


class FrozenCells(Reply):
    cells: list[FrozenCell]


class Freeze(Order[FrozenCells]):
    seconds: Duration | None = None


class Thawed(Reply):
    cells: list[CellRow]


class Thaw(Order[Thawed]):
    pass


class DrilledCell(Reply):
    signals: dict[str, int]
    held: bool
    canaries: list[str]


class Drill(InCell[DrilledCell]):
    """Looks at a drill's cell, silences its sensors, or destroys it once it is frozen."""

    silence: bool = False
    release: bool = False


class Delivery(Reply):
    run: str
    to: str
    delivered: bool
    error: str | None


class Deliveries(Reply):
    deliveries: list[Delivery]


class SendOwed(Request[Deliveries]):
    """Tries now to deliver what finished runs still owe to a collector or a webhook."""

    run: str | None = None
