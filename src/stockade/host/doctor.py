"""Finds out what this host can run by doing it: a build, and a cell with gateway and sensors in each isolation."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from stockade.api.cell import Cell
from stockade.api.run import Run, run_under
from stockade.client.jobs import Asker, job_on
from stockade.client.remote import Remote
from stockade.client.transport import chosen_warden
from stockade.client.warden import ask
from stockade.errors import CellStoppedError, HostError, InputError, StockadeError
from stockade.evidence.folder import read_events
from stockade.host.compatibility import table as compatibility
from stockade.host.decoy import DECOY, egress_to_decoy, listening_decoy
from stockade.host.drill_actions import http_get
from stockade.host.requirements import Check, requirements
from stockade.inputs.dockerfile.build import build_image
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.home import Home
from stockade.spec.policy.microvm import MICROVM_ISOLATIONS
from stockade.spec.policy.policy import Policy
from stockade.tools.installed import installed_tools
from stockade.wire.guest import CheckGuest
from stockade.wire.host import Ping
from stockade.wire.images import LookForFiles, RemoveImage, ResolveImage

ISOLATIONS = ("nested", "vm", "gvisor", "container")
_PATIENCE_S = 60
# Alerts that the host's policy raises for the refused lookup are then marked as a drill's.
_CONDITIONS = {"drill": "doctor"}


@dataclass(frozen=True)
class Findings:
    host: list[Check]
    isolations: list[Check]
    auto: str | None  # what `auto` comes to, if that works
    is_sound: bool
    tools: list[compatibility.Row] = field(default_factory=list)


async def serve_doctor(asker: Asker) -> None:
    asker.answer(await examine_host(await asker.receive(bool)))


async def examine_remote(remote: Remote, real_tools: bool) -> Findings:
    """All of it runs there, so a host that is out of use can still be examined."""
    async with job_on(remote, "doctor") as job:
        await job.send(real_tools)
        return await job.receive(Findings)


async def examine_host(real_tools: bool) -> Findings:
    """`real_tools` first makes an image with the programs that gVisor can break."""
    if isinstance(remote := chosen_warden(), Remote):
        return await examine_remote(remote, real_tools)
    host = requirements(Home.from_environment())
    for name, look in (("programs", _programs), ("warden", _warden), ("default image", _default_image)):
        if all(check.ok for check in host):
            host.append(await _tried(name, look()))
    if not all(check.ok for check in host):
        return Findings(host, [], None, is_sound=False)
    host.append(await _tried("build", _build()))
    isolations, broken = [], set()
    for name in ISOLATIONS:
        try:
            isolations.append(Check(name, True, await _cell(name)))
        except StockadeError as error:
            isolations.append(Check(name, False, error.message, error.fix or _fault(error.message).fix))
            if not isinstance(error, InputError):  # which is the host's policy forbidding it
                broken.add(name)
    async with run_under({"isolation": "auto"}, conditions=_CONDITIONS) as run:
        auto = run.isolation if any(check.ok for check in isolations if check.name == run.isolation) else None
    # A host without KVM, or that was set up without a guest, has no microVMs and is sound all the same.
    guest = await ask(CheckGuest())
    if not guest.monitor and not (guest.root and guest.problem):
        broken -= set(MICROVM_ISOLATIONS)
    tools = []
    if {"gvisor", "container"} <= {check.name for check in isolations if check.ok}:
        if real_tools:
            await compatibility.make_tools_image()
        tools = await compatibility.try_tools()
    return Findings(host, isolations, auto, bool(auto) and not broken and all(check.ok for check in host), tools)


async def _tried(name: str, look: Awaitable[str]) -> Check:
    try:
        return Check(name, True, await look)
    except StockadeError as error:
        return Check(name, False, error.message, error.fix)


async def _programs() -> str:
    tools = installed_tools()
    return " ".join([", ".join(f"{name} {version}" for name, version in tools.versions().items()), *tools.notices()])


async def _warden() -> str:
    return f"process {(await ask(Ping())).pid}"


async def _default_image() -> str:
    return (await ask(ResolveImage(reference=DEFAULT_IMAGE))).digest


async def _build() -> str:
    """Two steps, since a runtime that cannot clean up after itself fails only then."""
    token = secrets.token_hex(8)
    dockerfile = f"FROM {DEFAULT_IMAGE}\nRUN echo {token} >/doctor\nRUN grep -q {token} /doctor && touch /well\n"
    with tempfile.TemporaryDirectory() as context:
        built = await build_image(Path(context), dockerfile, policy=Policy())
    try:
        held = await ask(LookForFiles(reference=built, names=["well"], folders=("/",)))
    finally:
        await ask(RemoveImage(reference=built))
    if not held.names:
        raise _fault("A Dockerfile was built, but the image lacks what its steps wrote.")
    return "a Dockerfile with two RUN steps was built"


async def _cell(isolation: str) -> str:
    """Under the default policy, so a microVM counts only where KVM works."""
    token = secrets.token_hex(8)
    async with _run_with_decoy(isolation) as (run, decoy_port), run.cell(task="doctor") as cell:
        await cell.write_file("/tmp/doctor", token.encode())
        # `env` tries each folder on PATH, and a sensor that takes a miss for a loss shows it here.
        done = await cell.exec(["sh", "-c", f"env cat /tmp/doctor; : {token}"], timeout=_PATIENCE_S)
        if done.stdout != token.encode():
            raise _fault(f"A command in a cell gave status {done.returncode}, and not what it should print.")
        if decoy_port:
            await _dial_decoy(cell, decoy_port)
        # The gateway refuses this name itself. It comes last, since the host's policy may stop or freeze a cell for it.
        with contextlib.suppress(CellStoppedError), anyio.move_on_after(_PATIENCE_S):
            await cell.exec(["bash", "-c", f": </dev/tcp/{token}.stockade-doctor.invalid/80"])
    assert cell.summary
    if not cell.summary["teardown"]["verified"]:
        raise HostError("A cell ran, but its destruction is not verified.", "Run `stockade gc`.")
    events = [event for event in read_events(run.evidence) if event.cell == cell.id]
    if cell.summary["gaps"]:
        losses = [event for event in events if event.kind in ("sensor.lost", "sensor.dropped")]
        causes = (
            f"{each.fields.get('sensor')}: {each.fields.get('reason') or 'events were dropped'}" for each in losses
        )
        raise _fault(f"A cell ran, but its evidence has a gap ({'; '.join(dict.fromkeys(causes))}).")
    for kind, what in (
        ("process.exec", "sensors did not report a command"),
        ("net.dns", "gateway did not report a lookup"),
    ):
        if not any(event.kind == kind and token in str(event.fields) for event in events):
            raise _fault(f"A cell ran, but its {what}.")
    versions = ", ".join(f"{name} {version}" for name, version in cell.facts["runtimes"].items())
    ring = " in a microVM with KVM" if isolation in MICROVM_ISOLATIONS else ""
    gateway = "a lookup and a connection" if decoy_port else "a lookup"
    return f"a cell ran with no evidence gap, its gateway handled {gateway}, and it was destroyed ({versions}{ring})"


@contextlib.asynccontextmanager
async def _run_with_decoy(isolation: str) -> AsyncIterator[tuple[Run, int | None]]:
    """A run that may reach one listener on this host's loopback. Only root, with no host policy, may open that door."""
    if os.geteuid() or os.path.lexists(Home.from_environment().host_policy):
        async with run_under({"isolation": isolation}, conditions=_CONDITIONS) as run:
            yield run, None
        return
    async with listening_decoy() as port:
        policy = {"isolation": isolation, "egress": egress_to_decoy(port)}
        async with run_under(policy, conditions=_CONDITIONS) as run:
            yield run, port


async def _dial_decoy(cell: Cell, port: int) -> None:
    done = await cell.exec(["bash", "-c", f'{http_get(DECOY, port, "/")}; echo "$REPLY"'], timeout=_PATIENCE_S)
    if b" 204 " not in done.stdout:
        raise _fault("A cell could not reach a host that its policy allows, so the gateway does not work.")


def _fault(message: str) -> HostError:
    return HostError(message, f"Run `sudo stockade setup --update`, and see {Home.from_environment().log}.")
