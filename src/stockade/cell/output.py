"""The warden's copy of what a cell's services have written: the end of each, up to a cap."""

import asyncio
import binascii
from collections.abc import Iterable
from dataclasses import dataclass, field

from stockade.cell.endings import number
from stockade.engine.framing import Message, ProtocolError
from stockade.engine.output import KEPT_BYTES


@dataclass
class Tail:
    """`kept` has no gaps, and ends at byte `written` of the service's output."""

    kept: bytearray = field(default_factory=bytearray)
    written: int = 0

    def since(self, position: int) -> tuple[int, bytes]:
        """How many bytes after `position` are lost, and those that follow them."""
        lost = self.written - len(self.kept) - position
        return max(lost, 0), bytes(self.kept[max(-lost, 0) :])


class ServiceOutput:
    def __init__(self, services: Iterable[str]) -> None:
        self.tails = {name: Tail() for name in services}
        self.grown = asyncio.Event()  # replaced each time that it is set

    def receive(self, note: Message) -> None:
        tail, skipped = self.tails.get(str(note["output"])), number(note, "skipped", 2**48)
        try:
            data = binascii.a2b_base64(str(note.get("data")), strict_mode=True)
        except ValueError:
            tail = None
        if tail is None or skipped is None:
            raise ProtocolError("a malformed note of a service's output")
        if skipped:
            tail.kept.clear()
        tail.kept += data
        del tail.kept[:-KEPT_BYTES]
        tail.written += skipped + len(data)
        self.grown.set()
        self.grown = asyncio.Event()
