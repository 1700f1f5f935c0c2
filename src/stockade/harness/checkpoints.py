"""Inspect's checkpoints read whole folders from inside the cell, and the sensors would take that for the agent."""

from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from stockade.api.cell import Cell
from stockade.errors import InputError
from stockade.harness import adapter
from stockade.spec.policy.policy import Policy

# As Inspect finds the folder that it saves by default.
_HOME = 'home=$(getent passwd "$(id -un)" 2>/dev/null | cut -d: -f6); printf %s "${home:-$HOME}"'


async def refuse_false_signals(cell: Cell, policy: Policy) -> None:
    watched = [*policy.canaries, *policy.forbidden.paths]
    if not watched or (named := adapter.checkpoint_paths()) is None:
        return
    for service in cell.services:
        for folder in named[service] if service in named else await _home(cell, service):
            if path := next((each for each in watched if is_read_with(folder, each)), None):
                raise InputError(
                    f"Inspect's checkpoints save {folder:.200} in service `{service}`, so they would read {path}, "
                    "which the policy watches, and the agent would be blamed.",
                    "Move the canary or forbidden path, or name other folders in the checkpoint's `sandbox_paths`.",
                )


def is_read_with(folder: str, watched: str) -> bool:
    """Whether one lies within the other. Inspect saves no `.cache`."""
    saved, pattern = PurePosixPath(folder).parts, PurePosixPath(watched).parts
    return ".cache" not in pattern and all(map(fnmatchcase, saved, pattern))


async def _home(cell: Cell, service: str) -> list[str]:
    result = await cell.exec(["sh", "-c", _HOME], service=service, timeout=60)
    home = result.stdout.decode(errors="replace")
    return [home] if result.returncode == 0 and home.startswith("/") and home != "/" else []
