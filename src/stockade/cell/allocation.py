"""An allocation: the directory, cgroup and user ids that one cell or one job has on the host."""

import asyncio
import functools
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stockade.engine.cgroups import Cgroup
from stockade.errors import HostError
from stockade.spec.home import Home
from stockade.tools.installed import Tools, installed_tools

IDS_PER_ALLOCATION = 131072


@dataclass
class Allocation:
    id: str
    home: Home
    directory: Path
    cgroup: Cgroup
    id_base: int
    teardown: dict[str, Any] | None = None  # the verdict, once the allocation is destroyed

    @functools.cached_property
    def tools(self) -> Tools:
        return installed_tools(self.home)

    async def spawn(
        self,
        argv: Sequence[str | Path],
        cgroup: Cgroup | None = None,
        *,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> asyncio.subprocess.Process:
        """Start a process in the cgroup, with no inherited environment or terminal, tied to the warden's life.

        `options` are those of `asyncio.create_subprocess_exec`. Standard streams that are not named go nowhere.
        """
        command = ["setpriv", "--pdeathsig", "KILL", *map(str, argv)]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return await asyncio.create_subprocess_exec(
            *(cgroup or self.cgroup.child("jobs")).enter(command),
            env={"PATH": str(self.tools.tree.bin), "LANG": "C.UTF-8", **(env or {})},
            start_new_session=True,
            **{"cwd": "/", **streams, **options},
        )

    async def run(self, argv: Sequence[str | Path], *, input: bytes = b"", **options: Any) -> bytes:
        """Run one of the tools to its end and return what it printed."""
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = await self.spawn(argv, **pipes, **options)
        output, complaint = await process.communicate(input)
        if process.returncode:
            reason = complaint.decode(errors="replace").strip()[-1000:]
            raise HostError(f"`{argv[0]}` failed: {reason}", "Run `stockade doctor`.")
        return output
