"""Opening a run, and what a harness tells the warden about its samples."""

from typing import Annotated, Any

from pydantic import Field

from stockade.spec.policy.microvm import Isolation
from stockade.spec.policy.policy import Policy
from stockade.wire.message import Done, LeaseRequest, Reply, Request

Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
RunId = Annotated[str, Field(pattern=r"^[0-9]{8}-[0-9]{6}-[0-9a-f]{6}$")]  # a client makes a folder of that name


class RunOpened(Reply):
    run: RunId
    isolation: Isolation
    policy: dict[str, Any]  # under the host's ceiling, and without `response`
    notices: list[str]


class OpenRun(LeaseRequest[RunOpened, Done]):
    """The body is a `PolicyFiles`. A second END closes the run, and the reply comes once it is sealed."""

    policy: Policy
    conditions: dict[str, Any] = Field(default_factory=dict)


class Stop(Reply):
    by: str
    name: str
    reason: str


class Standing(Reply):
    stop: Stop | None
    signals: dict[str, int]
    counts: dict[str, int]


class ReportSample(Request[Standing]):
    """`sample` and `decision` become the fields of events."""

    cell: str
    tokens: int = Field(0, ge=0, lt=2**62)
    tool_calls: int = Field(0, ge=0, lt=2**62)
    scoring: bool = False
    restoring: bool = False  # Inspect is putting a checkpoint back, and the model has not been called yet
    sample: dict[str, Any] | None = None
    decision: dict[str, Any] | None = None
    stop: str | None = Field(None, max_length=500)  # why the call monitor ends the sample


class KeepResult(Request[Done]):
    """A sample's scores are final only once its cell has ended. Each cell gets one say, so none can be revised."""

    run: str
    cell: str
    digests: list[Digest] = Field(max_length=1000)
    flag_out: bool
    limits: dict[str, float | None]
    scores: dict[str, Any]
