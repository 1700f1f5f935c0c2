"""Runs the tools for a guest build, inside an allocation so that nothing outlives it."""

from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Sequence
from pathlib import Path

from stockade.cell.allocation import Allocation
from stockade.errors import HostError
from stockade.tools.roots import complaint_of


class ToolRunner:
    """A tool sees the allocation's directory and the tools' folder."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self.directory, self.home, self.tools = allocation.directory, allocation.home, allocation.tools

    async def run(self, name: str, *arguments: str | Path, stdin: bytes | None = None, check: bool = True) -> bytes:
        inside = self.tools.tree.inside(writable=[self.directory], readable=[self.tools.folder])
        return await self.run_command(name, [*inside, name, *arguments], stdin, check)

    async def text(self, name: str, *arguments: str | Path, check: bool = True) -> str:
        return (await self.run(name, *arguments, check=check)).decode(errors="replace")

    async def run_command(
        self, name: str, argv: Sequence[str | Path], stdin: bytes | None = None, check: bool = True
    ) -> bytes:
        process = await self._allocation.spawn(argv, stdin=DEVNULL if stdin is None else PIPE, stdout=PIPE, stderr=PIPE)
        output, errors = await process.communicate(stdin)
        if check and process.returncode != 0:
            said = complaint_of(errors.decode(errors="replace"))
            raise HostError(f"`{name}` failed with status {process.returncode} while preparing the guest:\n{said}")
        return output
