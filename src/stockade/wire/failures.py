"""Errors as messages, so that what the warden raises is what the client catches."""

import os

from pydantic import Field

from stockade import errors
from stockade.wire.message import Reply

_MAX_TEXT = 100_000
_KINDS = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.StockadeError)
}


class GuestFileError(Exception):
    """A system call failed inside a cell. The client raises it as the matching OSError."""

    def __init__(self, errno: int, path: str) -> None:
        super().__init__(os.strerror(errno))
        self.errno = errno
        self.path = path


class WardenGoneError(errors.HostError):
    """Or the link to it. Either way its cells are lost, and their work is worth running again."""

    def __init__(self, message: str = "The warden has gone, and its cells with it.") -> None:
        super().__init__(message, "Run again; `stockade doctor` checks the host.")


class Failure(Reply):
    kind: str = errors.StockadeError.__name__
    message: str = ""
    fix: str | None = None
    errno: int | None = Field(None, ge=0, lt=4096)
    path: str = ""

    @classmethod
    def of(cls, error: errors.StockadeError | GuestFileError) -> "Failure":
        if isinstance(error, GuestFileError):
            return cls(errno=error.errno, path=error.path)
        known = (*_KINDS, WardenGoneError.__name__)
        kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in known)
        return cls(kind=kind, message=error.message, fix=error.fix)

    def as_error(self) -> Exception:
        if self.errno is not None:
            return OSError(self.errno, os.strerror(self.errno), self.path)
        if self.kind == WardenGoneError.__name__:
            return WardenGoneError()
        fix = self.fix and self.fix[:_MAX_TEXT]
        return _KINDS.get(self.kind, errors.StockadeError)(self.message[:_MAX_TEXT], fix)
