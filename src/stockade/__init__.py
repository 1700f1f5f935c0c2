"""Stockade keeps AI agents inside their evaluations.

The names in `__all__` are the Python API; docs/python-api.md describes them. Every submodule is private.
"""

import importlib

__version__ = "0.2.0"

# The engine imports this package at the start of every cell, so nothing else is imported until it is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.api.cell import Cell, Result
    from stockade.api.run import Run, open_run
    from stockade.errors import (
        CellDiedError,
        CellStoppedError,
        CommandTimeoutError,
        HostError,
        InputError,
        OutputLimitError,
        StockadeError,
    )

__all__ = [
    "Cell",
    "CellDiedError",
    "CellStoppedError",
    "CommandTimeoutError",
    "HostError",
    "InputError",
    "OutputLimitError",
    "Result",
    "Run",
    "StockadeError",
    "open_run",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "errors" if name.endswith("Error") else "api.cell" if name in ("Cell", "Result") else "api.run"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
