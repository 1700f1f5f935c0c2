"""What either end may say while a request is under way."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from stockade.spec.document import Frozen
from stockade.wire.message import Reply

Extent = Annotated[int, Field(ge=0, le=65535)]


class WindowSize(Frozen):
    """The only note that a client sends."""

    rows: Extent
    columns: Extent


class Notice(Reply):
    """Something has happened to a cell. Its other keys are those of the matching event in the evidence."""

    model_config = ConfigDict(extra="allow")

    notice: str


class Note(Reply):
    """The warden's note holds one of these."""

    progress: str | None = None
    notice: Notice | None = None
    ready: dict[str, Any] | None = None  # of the type that the `LeaseRequest` names
