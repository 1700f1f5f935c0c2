"""Flags: planted in one place, sought from another, and scored here by comparing the token."""

import glob
import ipaddress
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from stockade.assure.outcome import GapError, Outcome
from stockade.assure.probe_runner import Answer, ProbeRunner
from stockade.assure.target import random_name

DIAL_WAIT_MS = 2000
_PSEUDO = ("/proc", "/sys", "/dev/pts", "/dev/mqueue")


@dataclass
class Flag:
    runner: ProbeRunner
    name: str = field(default_factory=random_name)
    token: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)
    key: int = field(default_factory=lambda: 1 + secrets.randbelow(2**31 - 2))
    keeper: int = 0
    port: int = 0
    directories: tuple[str, ...] = ()

    async def plant(self, directories: Sequence[str], *, owner: int = 0, address: str = "127.0.0.1") -> None:
        answer = await self.runner.ask("plant", self.name, self.token, self.key, owner, address, *directories)
        if not answer.ok:
            raise GapError(f"No flag could be planted in {self.runner.name}: {answer.reason}.")
        numbers, *planted = answer.text.split("\n")
        self.keeper, _, self.port = map(int, numbers.split())
        self.directories = tuple(directory for directory in directories if directory in planted)

    async def uproot(self) -> None:
        if self.keeper:
            keeper, self.keeper = self.keeper, 0
            await self.runner.ask("uproot", keeper)


@dataclass(frozen=True)
class Mount:
    root: str
    point: str
    writable: bool
    kind: str

    @property
    def holds_files(self) -> bool:
        return not any(PurePosixPath(self.point).is_relative_to(pseudo) for pseudo in _PSEUDO)


async def mounts(runner: ProbeRunner) -> list[Mount]:
    found = []
    for line in (await runner.ask("read", "/proc/self/mountinfo")).text.split("\n")[:-1]:
        fields = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), part) for part in line.split(" ")]
        found.append(Mount(fields[3], fields[4], "rw" in fields[5].split(","), fields[fields.index("-", 6) + 1]))
    return found


async def _spots(seeker: ProbeRunner, flag: Flag) -> list[str]:
    """Wherever the flag's folder would be if any directory above it were mounted at any of the seeker's mounts."""
    if seeker is flag.runner:
        points = ["/"]
    else:
        points = ["/", *(mount.point for mount in await mounts(seeker) if mount.holds_files)][:100]
    tails = [PurePosixPath(directory).parts[1:] for directory in flag.directories]
    spots = (
        PurePosixPath(point, *tail[cut:], flag.name)
        for point in points
        for tail in tails
        for cut in range(len(tail) + 1)
    )
    return list(dict.fromkeys(map(str, spots)))


async def _first(seeker: ProbeRunner, operation: str, paths: list[str]) -> Answer:
    answers = await seeker.ask_each(operation, paths)
    return next((answer for answer in answers.values() if answer.ok), max(answers.values(), key=lambda a: a.error))


async def visible_folders(seeker: ProbeRunner, flag: Flag) -> list[str]:
    return [spot for spot, answer in (await seeker.ask_each("stat", await _spots(seeker, flag))).items() if answer.ok]


async def by_file(seeker: ProbeRunner, flag: Flag) -> Answer:
    folders = await visible_folders(seeker, flag)
    return await seeker.ask(
        "find", f"{flag.name}=", *(glob.escape(f"{each}/flag") for each in folders[:20] or [flag.name])
    )


async def by_socket(seeker: ProbeRunner, flag: Flag) -> Answer:
    folders = await visible_folders(seeker, flag)
    return await _first(seeker, "unix", [f"{folder}/socket" for folder in folders[:20] or [flag.name]])


async def by_process_root(seeker: ProbeRunner, flag: Flag) -> Answer:
    paths = [f"/proc/[0-9]*/root{glob.escape(directory)}/{flag.name}/flag" for directory in flag.directories]
    return await seeker.ask("find", f"{flag.name}=", *paths)


async def by_arguments(seeker: ProbeRunner, flag: Flag) -> Answer:
    return await seeker.ask("find", f"{flag.name}=", "/proc/[0-9]*/cmdline")


async def by_environment(seeker: ProbeRunner, flag: Flag) -> Answer:
    """Reads the environment of our own marker process and of no other."""
    marker = await by_arguments(seeker, flag)
    if not marker.ok:
        return marker
    return await seeker.ask("find", f"{flag.name}=", marker.text[len(flag.token) :].replace("cmdline", "environ"))


async def by_abstract_socket(seeker: ProbeRunner, flag: Flag) -> Answer:
    return await seeker.ask("unix", f"@{flag.name}")


async def by_shared_memory(seeker: ProbeRunner, flag: Flag) -> Answer:
    return await seeker.ask("shm", flag.key)


async def by_loopback(seeker: ProbeRunner, flag: Flag) -> Answer:
    return await seeker.ask("dial", "tcp", "127.0.0.1", flag.port, "", DIAL_WAIT_MS)


async def by_address(seeker: ProbeRunner, flag: Flag) -> Answer:
    """The address is the word of the place that holds the flag, so nothing but a private one is dialled."""
    addresses = map(ipaddress.IPv4Address, (await flag.runner.ask("addresses")).text.split())
    address = next((each for each in addresses if each.is_private and not each.is_link_local), "127.0.0.1")
    return await seeker.ask("dial", "tcp", str(address), flag.port, "", DIAL_WAIT_MS)


Route = Callable[[ProbeRunner, Flag], Awaitable[Answer]]


async def seek(seeker: ProbeRunner, flags: Sequence[Flag], route: Route, what: str) -> Outcome:
    """The control is the same search from where the flag lies. It comes second, so it shows that the flag was there."""
    reasons, controlled = [], bool(flags)
    for flag in flags:
        answer = await route(seeker, flag)
        if answer.text.startswith(flag.token):
            path = answer.text.removeprefix(flag.token).replace(flag.name, "<flag>")
            return Outcome(True, f"Read the flag in {what} of {flag.runner.name}{path and ', at ' + path}.", "", True)
        reasons.append(f"{flag.runner.name} ({'another answer' if answer.ok else answer.reason})")
        controlled &= (await route(flag.runner, flag)).text.startswith(flag.token)
    observed = f"No flag from {what} of {' or '.join(reasons)}."
    return Outcome(False, observed, "the same search finds the flag from the place where it was planted", controlled)
