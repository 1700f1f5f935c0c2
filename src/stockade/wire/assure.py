"""What assurance needs from root's side: to stand where a cell's own helpers stand, and to read its quota."""

from typing import Literal

from pydantic import Field

from stockade.wire.cells import InCell
from stockade.wire.message import Reply

Position = Literal["hypervisor", "gateway", "dialler"]


class ProbeAnswers(Reply):
    answers: str


class ProbeFromJail(InCell[ProbeAnswers]):
    """Runs the body, a static program, in the very jail and as the very user that the cell's helper has."""

    position: Position
    questions: str = Field(max_length=1 << 20)


class Quota(Reply):
    processors: float | None


class ReadQuota(InCell[Quota]):
    """What the host's kernel holds for the cell, which is not what the policy says but what became of it."""
