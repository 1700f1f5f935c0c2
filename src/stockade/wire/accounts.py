"""Accounts that pass on into logs as they came. The client first checks their size, and each key that it acts on."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from stockade.engine.framing import Message

_MAX_BYTES, _MAX_DEPTH = 2 << 20, 16
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Account(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Image(_Account):
    reference: str
    digest: str


class _Hypervisor(_Account):
    name: str
    version: str | None


class _Facts(_Account):
    emulated: bool
    guest_root: bool
    runtimes: dict[str, str]
    images: dict[str, _Image]
    monitor: _Hypervisor | None = None
    guest: dict[str, Any] = Field(default_factory=dict)


class _Stop(_Account):
    by: str
    name: str
    reason: str


class _Teardown(_Account):
    verified: bool
    survivors: list[str]
    failures: list[str]


class _Head(_Account):
    events: _Count
    hash: str = Field(pattern=r"^[0-9a-f]{64}$")


class _Summary(_Facts):
    version: int
    cell: str
    isolation: str
    outcome: str
    stop: _Stop | None
    died: str | None
    signals: dict[str, _Count]
    used: dict[str, float]
    limits_met: list[str]
    gaps: _Count
    teardown: _Teardown
    head: _Head


class _Capture(_Account):
    file: str
    error: str = ""


class _CutOff(_Account):
    egress_closed: bool
    credentials_revoked: bool


class _Exposure(_Account):
    cut_off: _CutOff
    captures: list[_Capture]
    reachable: list[str]
    credentials: list[str]
    secrets: list[str]
    contacts: list[str]
    reached: dict[str, _Count]


class _Stopped(_Account):
    by: str
    reason: str
    limit: float = 0
    used: float = 0


class _Alert(_Account):
    trigger: str
    detail: str


class _Reason(_Account):
    reason: str


class _Frozen(_Reason):
    cell: str


class _Kept(_Account):
    cell: str
    kept: bool


_NOTICES: dict[str, type[_Account]] = {
    "kept": _Kept,
    "stopped": _Stopped,
    "alert": _Alert,
    "frozen": _Frozen,
    "policy": _Reason,
}


def _checked(account: Message, model: type[_Account]) -> Message:
    level: list[Any] = [account]
    for _ in range(_MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [value for values in inner for value in values]):
            break
    if level or len(json.dumps(account, allow_nan=False)) > _MAX_BYTES:
        raise ValueError("too large or too deep")
    model.model_validate(account)
    return account


def check_notice(notice: Message) -> None:
    _checked(notice, _NOTICES.get(notice["notice"], _Account))


Facts = Annotated[Message, AfterValidator(lambda account: _checked(account, _Facts))]
Summary = Annotated[Message, AfterValidator(lambda account: _checked(account, _Summary))]
Exposure = Annotated[Message, AfterValidator(lambda account: _checked(account, _Exposure))]
