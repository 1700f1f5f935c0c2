"""Reads a hypervisor's output, which the guest can write to, at a capped rate and into a capped buffer."""

import asyncio
import re

KEPT_BYTES = 32 << 10
_FREE_BYTES = 1 << 20  # past this, a flood is slowed to one buffer per pause
_PAUSE_S = 0.25
_ALARMS = ("Kernel panic", "soft lockup", "detected stall", "blocked for more than")  # the gravest first


class Console:
    def __init__(self) -> None:
        self.tail = b""
        self.total_bytes = 0

    async def follow(self, output: asyncio.StreamReader) -> None:
        while chunk := await output.read(KEPT_BYTES):
            self.total_bytes += len(chunk)
            self.tail = (self.tail + chunk)[-KEPT_BYTES:]
            if self.total_bytes > _FREE_BYTES:
                await asyncio.sleep(_PAUSE_S)

    def lines(self) -> list[str]:
        """Printable ASCII only, since these end up in messages."""
        text = re.sub(rb"[^ -~\n]", b"?", self.tail.replace(b"\r", b"")).decode()
        return [re.sub(r"^\[ *[\d.]+\] ", "", line)[:200] for line in text.splitlines() if line.strip()]

    def last_words(self) -> str:
        """The lines that best explain an ending: those up to a panic or a stall, without the register dump after it."""
        lines = self.lines()
        alarms = [number for alarm in _ALARMS for number, line in enumerate(lines) if alarm in line]
        return " | ".join(lines[: alarms[0] + 1 if alarms else None][-4:])

    def ending(self) -> str:
        return f"; the console ends: {words}" if (words := self.last_words()) else ""

    def panicked(self) -> bool:
        return b"Kernel panic" in self.tail

    def ran_out_of_memory(self) -> bool:
        return bool(re.search(rb"Kernel panic[^\n]*(?:Out of memory|deadlocked on memory)", self.tail))
