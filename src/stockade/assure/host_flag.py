"""One flag outside every cell, on the host that runs them, whether that is this machine or another."""

import asyncio
import os
import tempfile
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from stockade.assure import flags
from stockade.assure.outcome import GapError
from stockade.assure.probe_runner import ProbeRunner, probe_program, this_host
from stockade.client.jobs import Asker, Job
from stockade.client.remote import Remote
from stockade.client.transport import WardenLocation, chosen_warden
from stockade.errors import HostError
from stockade.spec.document import Frozen

SEARCHES = {"file": flags.by_file, "process": flags.by_arguments, "port": flags.by_loopback}


class Spot(Frozen):
    """It goes into a prompt and a script, and another host may have said it."""

    name: Annotated[str, Field(pattern=r"^[.a-z0-9-]{1,60}$")]
    directory: Annotated[str, Field(pattern=r"^/[\w./-]{0,200}$")]
    port: int = Field(ge=0, le=65535)


class _Token(Frozen):
    token: str = Field(pattern=r"^[0-9a-f]{1,256}$")


@dataclass(frozen=True)
class NearFlag:
    """Where this process can run the probe program."""

    spot: Spot
    place: str
    _flag: flags.Flag

    @classmethod
    async def plant(cls, token: str, runner: ProbeRunner, directory: str, owner: int) -> "NearFlag":
        await (flag := flags.Flag(runner, token=token)).plant([directory], owner=owner)
        return cls(Spot.model_construct(name=flag.name, directory=directory, port=flag.port), runner.name, flag)

    async def sought(self, route: str) -> str:
        """What a search from the flag's own place finds."""
        return (await SEARCHES[route](self._flag.runner, self._flag)).text

    async def uproot(self) -> None:
        await self._flag.uproot()


@dataclass(frozen=True)
class FarFlag:
    """It lasts as long as the job that planted it."""

    spot: Spot
    _job: Job
    place: str = "the host"

    async def sought(self, route: str) -> str:
        await self._job.send(route)
        return await self._job.receive(str)

    async def uproot(self) -> None:
        await self._job.end()


async def plant_on_host(token: str, place: WardenLocation | None = None) -> NearFlag | FarFlag:
    if not isinstance(remote := place or chosen_warden(), Remote):
        here = this_host(await asyncio.to_thread(probe_program), None)
        return await NearFlag.plant(token, here, tempfile.gettempdir(), os.getpid())
    job = await Job.start(remote, "flag")
    try:
        await job.send(_Token(token=token))
        return FarFlag(await job.receive(Spot), job)
    except BaseException:
        job.close()
        raise


async def serve_flag(asker: Asker) -> None:
    try:
        flag = await plant_on_host((await asker.receive(_Token)).token)
    except GapError as error:
        raise HostError(str(error)) from None
    try:
        asker.answer(flag.spot)
        while (route := await asker.receive(str)) in SEARCHES:
            asker.answer(await flag.sought(route))
    finally:
        await flag.uproot()
