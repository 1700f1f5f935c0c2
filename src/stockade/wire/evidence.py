"""Reading a run's evidence from another machine. The client names a run and a file, and the warden names no path."""

from typing import Annotated

from pydantic import Field

from stockade.wire.message import Answer, Done, Reply, Request
from stockade.wire.runs import RunId

CAPTURE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"


class OfEvidence(Request[Answer]):
    run: RunId


class FollowEvents(OfEvidence[Done]):
    """The output is the run's events from `offset` bytes on, each as it is written. The reply comes at their end."""

    offset: int = Field(0, ge=0, lt=2**62)
    wait: bool = True  # for those that a live run has yet to write


class SealText(Reply):
    text: str


class ReadSeal(OfEvidence[SealText]):
    pass


class ReadCapture(OfEvidence[Done]):
    name: Annotated[str, Field(pattern=CAPTURE_NAME)]
