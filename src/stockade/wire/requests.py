"""The arguments of the operations on runs and cells."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from stockade.spec.cell.cell import CellSpec, Labels
from stockade.spec.document import Frozen
from stockade.spec.policy.policy import Policy


def _whole(text: str) -> str:
    if "\0" in text:
        raise ValueError("embedded null byte")
    text.encode(errors="surrogateescape")  # what no bytes can stand for is refused here, as a ValueError
    return text


Text = Annotated[str, AfterValidator(_whole)]
Extent = Annotated[int, Field(ge=0, le=65535)]


class OpenRun(Frozen):
    policy: Policy
    conditions: dict[str, Any] = Field(default_factory=dict)


class OpenCell(Frozen):
    run: str
    spec: CellSpec
    labels: Labels = Field(default_factory=Labels)


class InCell(Frozen):
    cell: str


class InService(InCell):
    service: str | None = None
    user: Text | None = None


class WindowSize(Frozen):
    rows: Extent
    columns: Extent


class Exec(InService):
    command: list[Text] = Field(min_length=1)
    cwd: Text | None = None
    env: dict[Text, Text] = Field(default_factory=dict)
    timeout_s: float | None = Field(None, ge=0, lt=1e9)
    input: bool = False
    terminal: WindowSize | None = None


class Read(InService):
    path: Text
    limit: int = Field(ge=0, lt=2**62)


class Write(InService):
    path: Text
    mode: int | None = Field(None, ge=0, le=0o7777)
