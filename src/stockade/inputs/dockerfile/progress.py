"""Shows a build's steps, and that a slow one is alive."""

import time

import anyio

from stockade.inputs.images.tools import say

REMINDER_S = 15.0
_WARNING = "BUILD WARNING: "  # from tools/gvisor_files.go, perhaps after half a line of the step's own


class BuildProgress:
    """With `verbose`, it shows all that the steps print."""

    def __init__(self, origin: str, verbose: bool) -> None:
        self._origin, self._verbose = origin, verbose
        self._pending, self._step, self._last_line = b"", "", ""
        self._began = self._shown = time.monotonic()

    def take(self, chunk: bytes) -> None:
        *lines, self._pending = (self._pending[-4096:] + chunk).split(b"\n")
        for line in map(_as_seen, lines):
            if loss := line.partition(_WARNING)[2]:
                self._show(f"Warning: {self._origin}: {loss[:500]}")
                continue
            is_step = line.startswith(("STEP [", "CACHED ["))
            if is_step:
                self._step, self._began, self._last_line = line.partition(" ")[2], time.monotonic(), ""
            elif line.strip():
                self._last_line = line
            if is_step or self._verbose:
                self._show(line if self._verbose else line[:160])

    async def remind(self) -> None:
        while True:
            await anyio.sleep(self._shown + REMINDER_S - time.monotonic())
            if (now := time.monotonic()) >= self._shown + REMINDER_S:
                said = _as_seen(self._pending).strip() or self._last_line
                step = self._step[:80] or "starting"
                self._show(f"{self._origin}: {step}: {now - self._began:.0f} s so far{said and ': '}{said[:120]}")

    def _show(self, line: str) -> None:
        self._shown = time.monotonic()
        say(f"  {line}")


def _as_seen(line: bytes) -> str:
    """A progress bar draws over its line."""
    return line.decode(errors="replace").rstrip("\r").rpartition("\r")[2]
