"""Reaching a port of a live cell from outside. The warden listens nowhere: the bytes travel in the request."""

from typing import Annotated

from pydantic import Field

from stockade.wire.cells import InService
from stockade.wire.message import Done, LeaseRequest

Port = Annotated[int, Field(ge=1, le=65535)]


class OpenForward(LeaseRequest[Done, Done]):
    """Records who is about to connect. The reply comes once the cell has ended."""

    cell: str
    service: str
    port: Port


class Connect(InService[Done]):
    """One TCP connection. The body goes to the port, and what comes from it is the output."""

    port: Port
