"""The bases of all requests and replies. A request's class names its operation, and says what the reply is."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stockade.engine.framing import Message
from stockade.spec.document import Frozen, explain

Seconds = Annotated[float, Field(gt=-1e11, lt=1e11)]  # which a date or a length of time can hold


class Reply(BaseModel):
    """A key that it does not know is dropped, so that a newer warden may say more."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)

    def as_json(self) -> Message:
        return self.model_dump(mode="json", exclude_unset=True)


class Done(Reply):
    """There is nothing to say but that it worked."""


Answer = TypeVar("Answer", bound=Reply)
Ready = TypeVar("Ready", bound=Reply)


@dataclass(frozen=True)
class Handler:
    request: "type[Request[Any]]"
    function: Callable[[Any, Any, Any], Awaitable[Reply]]


class Request(Frozen, Generic[Answer]):
    """A key that it does not know is refused, since it may be a limit that an older warden would not apply."""

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:  # what a user typed often gets its first check here
            raise explain(type(self), error, "the request") from None

    def as_json(self) -> Message:
        """Only what was stated, since the host's ceiling treats a default differently."""
        return self.model_dump(mode="json", exclude_unset=True)

    @classmethod
    def handler(cls, function: Callable[[Any, Any, Self], Awaitable[Answer]]) -> Handler:
        """Marks the warden's function for this operation, and has mypy check what it takes and returns."""
        return Handler(cls, function)

    @classmethod
    def reply_type(cls) -> type[Answer]:
        found: type[Answer] = _arguments(cls)[-1]
        return found


class LeaseRequest(Request[Answer], Generic[Ready, Answer]):
    """Opens something that lasts as long as the request. `Ready` comes once it is open, and the reply at its end."""

    @classmethod
    def ready_type(cls) -> type[Ready]:
        found: type[Ready] = _arguments(cls)[0]
        return found


def _arguments(request: type[BaseModel]) -> tuple[Any, ...]:
    given = (base.__pydantic_generic_metadata__["args"] for base in request.__mro__ if issubclass(base, BaseModel))
    return next(filter(None, given))
