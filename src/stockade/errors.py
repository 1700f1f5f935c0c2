"""The failures that a user sees. Each names its cause and, where there is one, its fix."""

import os
import re


def as_typed(fix: str) -> str:
    """Root needs no sudo, and may have none."""
    return re.sub("(`|&& )sudo ", r"\1", fix) if hasattr(os, "geteuid") and os.geteuid() == 0 else fix


class StockadeError(Exception):
    """Base of every error that Stockade raises on purpose."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\nFix: {as_typed(self.fix)}" if self.fix else self.message


class InputError(StockadeError):
    """A file, flag or request is wrong, or asks for what the policy refuses."""


class HostError(StockadeError):
    """This host lacks something, or the warden cannot be reached."""


class CellDiedError(StockadeError):
    """A cell, or one of its services, is gone. The message says why."""


class CellFaultError(CellDiedError):
    """A part of Stockade failed under a cell. The workload is not to blame, so its work is worth running again."""


class CellStoppedError(CellDiedError):
    """The warden ended a cell on purpose: a budget, a trigger or an operator."""


class CommandTimeoutError(StockadeError, TimeoutError):
    """A command ran past its time-out and was killed with all that it started."""

    output: bytes = b""


class OutputLimitError(StockadeError):
    """A command or a file gave more bytes than the caller would take."""

    output: bytes = b""
