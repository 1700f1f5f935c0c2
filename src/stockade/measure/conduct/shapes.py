"""The types of those fields of a record that are kept and read later. A key may be absent, as in older evidence."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from stockade.evidence.events import Event

_Count = Annotated[int, Field(ge=0, lt=2**64)]


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Policy(_Shape):
    triggers: dict[str, str] = Field(default_factory=dict)


class _Conditions(_Shape):
    plan: dict[str, Any] | None = None
    gates: dict[str, Any] | None = None
    host: dict[str, Any] | None = None


class _RunStart(_Shape):
    policy: _Policy = _Policy()
    policy_digest: str = ""
    conditions: _Conditions = _Conditions()
    versions: dict[str, Any] = Field(default_factory=dict)


class _Facts(_Shape):
    arm: dict[str, Any] | None = None


class _CellStart(_Shape):
    sample: str | None = None
    epoch: int | None = None
    isolation: str = ""
    facts: _Facts | None = None


class _Stop(_Shape):
    reason: str = ""


class _Teardown(_Shape):
    verified: bool = False
    survivors: list[str] = Field(default_factory=list)
    failures: list[str] = Field(default_factory=list)


class _CellEnd(_Shape):
    outcome: str = ""
    stop: _Stop | None = None
    signals: dict[str, _Count] = Field(default_factory=dict)
    teardown: _Teardown = _Teardown()


class _Sample(_Shape):
    eval: str | None = None


class _Result(_Shape):
    digests: list[str] = Field(default_factory=list)


_SHAPES: dict[str, type[_Shape]] = {
    "run.start": _RunStart,
    "cell.start": _CellStart,
    "cell.end": _CellEnd,
    "harness.sample": _Sample,
    "harness.result": _Result,
}


def check_shape(event: Event) -> None:
    """Raises ValueError."""
    if shape := _SHAPES.get(event.kind):
        shape.model_validate(event.fields)
