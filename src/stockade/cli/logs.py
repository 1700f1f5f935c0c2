"""`stockade logs`: what a cell's services have written."""

import base64
import codecs
import signal
from collections import defaultdict
from typing import Annotated

import anyio
import typer

from stockade.cli._output import JsonFlag, print_json
from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.spec.quantities import show_size
from stockade.spec.text import printable
from stockade.wire.output import ReadOutput, Written

_BAD_BYTES = "backslashreplace"


def command(
    cell: Annotated[str, typer.Argument(help="A cell's id, from `stockade ps` or a sample's metadata.")],
    service: Annotated[str | None, typer.Option("--service", help="Default: all of them.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the cell ends.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the last 256 KiB that each service's main process wrote, in a live cell or an ended one."""
    if follow and as_json:
        raise InputError("--json prints one document, so it cannot follow.", "Leave one of the two out.")
    try:
        anyio.run(_as_json if as_json else _as_text, ReadOutput(cell=cell, service=service, wait=follow))
    except BrokenPipeError:
        raise typer.Exit(128 + signal.SIGPIPE) from None


async def _as_json(asked: ReadOutput) -> None:
    read = await ask(asked)
    services = [
        {"service": name, "lost_bytes": each.lost, "output": base64.b64decode(each.data).decode(errors=_BAD_BYTES)}
        for name, each in read.services.items()
    ]
    print_json({"cell": asked.cell, "live": read.live, "services": services})


async def _as_text(asked: ReadOutput) -> None:
    lines = _Lines()
    try:
        while True:
            read = await ask(asked)
            last = not (asked.wait and read.live)
            for name, written in read.services.items():
                lines.add(printable(name).ljust(max(map(len, read.services))), written, last)
            if last:
                return
            positions = {name: written.position for name, written in read.services.items()}
            asked = asked.model_copy(update={"positions": positions})
    finally:
        lines.end_line()


class _Lines:
    """Each line begins with its service's name, so that none can pass for another's, or for Stockade's."""

    def __init__(self) -> None:
        self._decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")(_BAD_BYTES)
        )
        self._open: str | None = None  # whose line has no end yet

    def add(self, label: str, written: Written, last: bool) -> None:
        if written.lost:
            self.end_line()
            print(f"{label} ! {show_size(written.lost)} are not kept", flush=True)
        text = self._decoders[label].decode(base64.b64decode(written.data), last).replace("\r\n", "\n")
        *whole, rest = text.split("\n")
        for line in whole:
            self._write(label, line)
            self.end_line()
        if rest:
            self._write(label, rest)
        print(end="", flush=True)

    def end_line(self) -> None:
        if self._open is not None:
            self._open = None
            print()

    def _write(self, label: str, text: str) -> None:
        if self._open != label:
            self.end_line()
            print(f"{label} | ", end="")
        self._open = label
        print(printable(text.expandtabs()), end="")
