"""A run on a cluster has a part on each node. Nodes never meet, so the client carries what is shared."""

from typing import Annotated, Literal

from pydantic import Field

from stockade.wire.message import Reply, Request

SPREAD_KEY = "spread"  # in the conditions of each part: the id that all of them share
MAX_NEWS = 500

SpreadId = Annotated[str, Field(pattern=r"^spread-[0-9a-f]{12}$")]
Total = Literal["commands", "commands_per_minute", "bytes_out", "requests", "tokens", "tool_calls"]
Totals = dict[Total, Annotated[int, Field(ge=0, lt=2**80)]]


class First(Reply):
    """A canary's value and where it was planted, or a refused destination and the sample that tried it first."""

    kind: Literal["canary", "destination"]
    value: str = Field(max_length=253)
    cell: str = Field(pattern=r"^[0-9a-f]{12}$")
    detail: str = Field(max_length=300)


class Shared(Reply):
    used: Totals
    news: list[First] = Field(max_length=MAX_NEWS)


class ShareRun(Request[Shared]):
    """Tells one part what the others have used and seen. The reply is its own use, and what it has seen since."""

    run: str
    age_s: float = Field(ge=0, lt=1e12)
    used: Totals
    news: list[First] = Field(max_length=MAX_NEWS)


class Located(Reply):
    names: list[str]
    spread: list[SpreadId] = Field(max_length=10_000)  # of the runs among them


class Locate(Request[Located]):
    """Which of these ids are of this host's live runs, its live cells, or ended cells that left something."""

    names: list[str] = Field(max_length=10_000)
