"""What either end may say while a request is under way."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from stockade.spec.document import Frozen
from stockade.wire.accounts import check_notice
from stockade.wire.message import Reply
from stockade.wire.runs import RunId

Extent = Annotated[int, Field(ge=0, le=65535)]


class WindowSize(Frozen):
    """The only note that a client sends."""

    rows: Extent
    columns: Extent


class Notice(Reply):
    """Something has happened to a cell. Its other keys are those of the matching event in the evidence."""

    model_config = ConfigDict(extra="allow")

    notice: str

    @model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        check_notice(dict(self))
        return self


class Note(Reply):
    """The warden's note holds one of these."""

    progress: str | None = None
    notice: Notice | None = None
    run: RunId | None = None  # that the request has opened for its own evidence, as a build does
    ready: dict[str, Any] | None = None  # of the type that the `LeaseRequest` names
