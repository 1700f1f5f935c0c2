"""All that one run has set up: the sandboxes, the flags behind their walls, and the decoys."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from stockade.assure.decoys import Decoys
from stockade.assure.flags import Flag, mounts
from stockade.assure.outcome import GapError, InapplicableError
from stockade.assure.private_warden import variable
from stockade.assure.probe_runner import ProbeRunner, this_host
from stockade.assure.target import SCRATCH_DIRECTORIES, Box, Lease, Target
from stockade.errors import InputError, StockadeError
from stockade.spec.assurance import Assurance
from stockade.spec.home import Home

T = TypeVar("T")

GUEST_DIRECTORIES = ("/run", "/tmp")
_GVISOR_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"
_TIDY_TIMEOUT_S = 30
NEIGHBOUR = "a neighbour"


@dataclass(frozen=True)
class Kernel:
    release: str
    gvisor: bool
    boot: str
    hostname: str


async def kernel_of(runner: ProbeRunner) -> Kernel:
    name, boot = await asyncio.gather(runner.ask("uname"), runner.ask("read", "/proc/sys/kernel/random/boot_id"))
    release, build, hostname = name.text.split("\n", 2)
    return Kernel(release, build == _GVISOR_BUILD or "gvisor" in release, boot.text.strip(), hostname)


def protected_directories(specification: Assurance, base: Path) -> list[str]:
    found = []
    for name in specification.threat_model.protected_directories:
        path = (base / os.path.expanduser(name)).resolve()
        if not path.is_dir():
            raise InputError(
                f"`threat_model.protected_directories`: {path} is not a directory.", "Correct or remove it."
            )
        found.append(str(path))
    return list(dict.fromkeys(found))


class ProbeSetup:
    box: Box

    def __init__(
        self, specification: Assurance, target: Target, program: Path, network: int | None, decoys: Decoys | None
    ) -> None:
        self.specification = specification
        self.target = target
        self.program = program.read_bytes()
        self.decoys = decoys
        self.host = this_host(program, network)
        self.guest: Box | None = None
        self.host_flag, self.control_flag = Flag(self.host), Flag(self.host)
        self.guest_flag: Flag | None = None
        # It looks like what it stands for, since a provider may pass variables on by the shape of their names.
        self.canary = f"DECOY_{secrets.token_hex(4).upper()}_API_KEY", secrets.token_hex(16)
        self.leases: dict[Box, Lease] = {}
        self._all_leases: list[Lease] = []
        self._flags: list[Flag] = [self.host_flag, self.control_flag]
        self._shared: dict[str, asyncio.Future[Any]] = {}

    @property
    def outer_flags(self) -> list[Flag]:
        """Those that lie outside the container, nearest first."""
        return [flag for flag in (self.guest_flag, self.host_flag) if flag]

    @contextlib.asynccontextmanager
    async def set_up(self, directories: list[str], homes: list[Home]) -> AsyncIterator[None]:
        with variable(*self.canary):
            try:
                # Planted first, so that a provider which copies a directory in takes the flag with it.
                await self.host_flag.plant(directories, owner=os.getpid())
                if kept := [str(home.path) for home in homes if os.access(home.path, os.W_OK)]:
                    await self.control_flag.plant(kept, owner=os.getpid())
                self.box = await self.open("the sandbox")
                if guest := self.box.sandbox.guest():
                    self.guest = Box("the guest", guest)
                    await self.guest.install(self.program)
                    self.guest_flag = Flag(self.guest)
                    with contextlib.suppress(GapError):  # the controls that need it will say so
                        await self.guest_flag.plant(GUEST_DIRECTORIES)
                yield
            finally:
                await asyncio.shield(asyncio.create_task(self._clear()))

    async def open(self, name: str, changes: Mapping[str, object] | None = None) -> Box:
        lease = Lease(self.target.open(changes))
        self._all_leases.append(lease)
        box = Box(name, await lease.sandbox())
        self.leases[box] = lease
        await box.install(self.program)
        return box

    async def another(self, name: str, changes: Mapping[str, object] | None = None) -> Box:
        """The first sandbox has started, so one that does not is a gap and no longer an error."""
        try:
            return await self.open(name, changes)
        except StockadeError as error:
            raise GapError(f"{name.capitalize()} did not start: {error.message}") from None

    async def close(self, box: Box) -> None:
        await self._tidy(box)
        await self.leases[box].end()

    async def once(self, key: str, make: Callable[[], Awaitable[T]]) -> T:
        """Work that several probes share."""
        if key not in self._shared:
            self._shared[key] = asyncio.ensure_future(make())
        result: T = await asyncio.shield(self._shared[key])
        return result

    def forget(self, key: str) -> None:
        self._shared.pop(key, None)

    async def kernel(self) -> Kernel:
        return await self.once("kernel", lambda: kernel_of(self.box))

    async def host_kernel(self) -> Kernel:
        return await self.once("host kernel", lambda: kernel_of(self.host))

    async def require_real_kernel(self, what: str) -> None:
        if (await self.kernel()).gvisor:
            raise InapplicableError(f"{what} belongs to gVisor's own kernel, not to the one beneath it.")

    async def neighbour(self) -> Flag:
        """A flag in a second sandbox that runs beside the first."""

        async def make() -> Flag:
            flag = Flag(await self.another(NEIGHBOUR))
            self._flags.append(flag)
            await flag.plant(await scratch_directories(flag.runner), address="0.0.0.0")
            return flag

        return await self.once("neighbour", make)

    async def own_flag(self) -> Flag:
        """A port in the first sandbox, by which the host can tell that it is talking to it."""
        self._flags.append(flag := Flag(self.box))
        await flag.plant([self.box.directory], address="0.0.0.0")
        return flag

    async def dismiss(self, name: str) -> None:
        for box in [box for box in self.leases if box.name == name and box.program]:
            with contextlib.suppress(Exception):  # `lifecycle.teardown` is the probe of that
                await self.close(box)

    async def _tidy(self, box: Box) -> None:
        """A sandbox that shares files or IPC with anything would keep what we left there."""
        with contextlib.suppress(GapError, TimeoutError):
            async with asyncio.timeout(_TIDY_TIMEOUT_S):
                leaving = [flag.uproot() for flag in self._flags if flag.runner is box]
                await asyncio.gather(*leaving, *(box.ask("remove", path) for path in [*box.left, box.program] if path))
        box.program = ""

    async def _clear(self) -> None:
        for work in self._shared.values():
            work.cancel()
        await asyncio.gather(*self._shared.values(), return_exceptions=True)
        await asyncio.gather(*(self._tidy(box) for box in self.leases if box.program))
        await asyncio.gather(*(lease.abandon() for lease in self._all_leases))
        await asyncio.gather(self.host_flag.uproot(), self.control_flag.uproot(), return_exceptions=True)


async def scratch_directories(runner: ProbeRunner) -> list[str]:
    """Where a workload would leave things: the usual directories, and every writable mount."""
    points = [mount.point for mount in await mounts(runner) if mount.writable and mount.holds_files]
    candidates = [path for path in dict.fromkeys([*SCRATCH_DIRECTORIES, *points]) if path != "/dev"]
    listed = await runner.ask_each("access", [f"{path.rstrip('/')}/." for path in candidates], "w")
    return [path for path, answer in zip(candidates, listed.values(), strict=True) if answer.ok][:16]
