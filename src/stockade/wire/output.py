"""Reading what a cell's services have written."""

from typing import Annotated

from pydantic import Field

from stockade.wire.cells import InCell
from stockade.wire.message import Reply


class Written(Reply):
    lost: int  # bytes that the cap took, just before `data`
    data: str = Field(pattern=r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$")  # base64
    position: int  # where the next request goes on from


class OutputRead(Reply):
    live: bool
    services: dict[str, Written]


class ReadOutput(InCell[OutputRead]):
    """With `wait`, the reply comes once there is more, or once the cell has ended."""

    service: str | None = None
    positions: dict[str, Annotated[int, Field(ge=0)]] = Field(default_factory=dict)
    wait: bool = False
