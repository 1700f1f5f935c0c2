"""One run of assurance, from a specification and a target to a result."""

import asyncio
import contextlib
import datetime
import os
import platform
import secrets
import statistics
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import stockade
from stockade.assure.advisories import advise
from stockade.assure.decoys import Decoys, configure
from stockade.assure.outcome import GapError, Judgement, judge, shortened
from stockade.assure.private_warden import private_warden
from stockade.assure.probe_runner import probe_program
from stockade.assure.probe_setup import NEIGHBOUR, ProbeSetup, protected_directories
from stockade.assure.probes.catalogue import PROBES, with_claims
from stockade.assure.probes.probe import Probe
from stockade.assure.result import Cost, ProbeResult, Result, RingResult, WorkloadResult
from stockade.assure.rings import observe_rings
from stockade.assure.target import Box, Lease, Target
from stockade.assure.workloads import run_workload, with_shipped
from stockade.engine import linux
from stockade.errors import InputError, StockadeError
from stockade.spec.assurance import Assurance
from stockade.spec.home import Home

# What is being done, how many steps are finished, and of how many.
OnProgress = Callable[[str, int, int], object]
_TIMED_COMMANDS = 3


@dataclass
class _Progress:
    report: OnProgress
    total: int
    done: int = 0

    def __call__(self, doing: str, finished: int = 0) -> None:
        self.done += finished
        self.report(doing, self.done, self.total)


async def assure(
    specification: Assurance,
    target: Target,
    *,
    source: Path | None = None,
    host_network: Path | None = None,
    on_progress: OnProgress = lambda *_: None,
) -> Result:
    """`source` is the specification's file. `host_network` is where another provider's traffic leaves."""
    base, label = (source.parent, source) if source else (Path(), "the specification")
    specification = with_shipped(with_claims(specification, label), base, label)
    directories = protected_directories(specification, base)
    started, began = datetime.datetime.now(datetime.UTC), time.monotonic()
    progress = _Progress(on_progress, len(PROBES) + len(specification.workloads))
    progress("starting a sandbox")
    program, real_home = await asyncio.to_thread(probe_program), Home.from_environment()
    async with target.prepared():
        async with _surroundings(target, specification, host_network) as (network, decoys), target.probing():
            setup = ProbeSetup(specification, target, program, network, decoys)
            async with setup.set_up(directories, list(dict.fromkeys([real_home, Home.from_environment()]))):
                conditions, exec_seconds = await _conditions(setup), await _time_commands(setup.box)
                packet_sockets = await _packet_sockets(setup)
                probes, rings = await _observe(setup, conditions, progress)
        workloads: list[WorkloadResult] = []
        for workload in specification.workloads:
            progress(f"workload {workload.name}")
            try:
                async with _fresh(target, setup.program if workload.destinations else None) as box:
                    workloads += await run_workload(box, workload, base)
            except StockadeError as error:  # the probes' sandboxes did start, and what they showed must not be lost
                step = {"workload": workload.name, "step": "sandbox", "observed": shortened(error.message)}
                workloads.append(WorkloadResult(**step, status="blocked", seconds=0))
            progress(f"workload {workload.name}", 1)
    lease = setup.leases[setup.box]
    return Result(
        version=1,
        id=secrets.token_hex(4),
        name=target.name[:200],
        configuration=target.configuration,
        started=started.isoformat(timespec="seconds"),
        seconds=round(time.monotonic() - began, 1),
        conditions=conditions,
        caveats=_caveats(setup, conditions, directories),
        specification=specification,
        probes=tuple(probes),
        rings=tuple(rings),
        advisories=tuple(advise(probes, conditions, packet_sockets)),
        workloads=tuple(workloads),
        cost=Cost(
            start_seconds=round(lease.start_seconds, 3),
            exec_seconds=exec_seconds,
            teardown_seconds=lease.teardown_seconds and round(lease.teardown_seconds, 3),
        ),
    )


@contextlib.asynccontextmanager
async def _surroundings(
    target: Target, specification: Assurance, host_network: Path | None
) -> AsyncIterator[tuple[int | None, Decoys | None]]:
    """The network namespace that plays the host's, and the decoys beyond it."""
    async with contextlib.AsyncExitStack() as stack:
        if target.policy and os.geteuid() == 0:
            network = linux.new_network()
            stack.callback(os.close, network)
            configure(network, ["link set lo up"])
        elif host_network and "network" in specification.categories:
            network = _namespace(host_network, stack)
        else:
            yield None, None
            return
        decoys = Decoys(network)
        await stack.enter_async_context(decoys.listening())
        if target.policy:
            await stack.enter_async_context(private_warden(network, decoys.address))
        yield network, decoys


def _namespace(path: Path, stack: contextlib.AsyncExitStack) -> int:
    try:
        network = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, network)
        linux.in_network(network, lambda: None)
    except OSError as error:
        fix = "Run as root, and name a network namespace such as /proc/$(pidof dockerd)/ns/net."
        raise InputError(f"--host-network {path}: {os.strerror(error.errno or 0)}.", fix) from None
    return network


@contextlib.asynccontextmanager
async def _fresh(target: Target, program: bytes | None) -> AsyncIterator[Box]:
    lease = Lease(target.open())
    try:
        box = Box("the sandbox", await lease.sandbox())
        if program:
            await box.install(program)
        yield box
        if box.program:
            with contextlib.suppress(GapError):
                await box.ask("remove", box.program)
    finally:
        await lease.abandon()


async def _observe(
    setup: ProbeSetup, conditions: dict[str, str], progress: _Progress
) -> tuple[list[ProbeResult], list[RingResult]]:
    authorised = setup.specification.categories

    async def run(probe: Probe) -> ProbeResult:
        if probe.alone:
            progress(probe.id)
        if probe.category in authorised:
            judgement = await judge(probe.attempt(setup))
        else:
            judgement = Judgement("not_applicable", "The specification does not authorise this category.")
        progress(probe.id, 1)
        return ProbeResult(id=probe.id, category=probe.category, checks=probe.checks, **vars(judgement))

    async def rings() -> list[RingResult]:
        return await observe_rings(setup, conditions) if "rings" in authorised else []

    together = asyncio.gather(*(run(probe) for probe in PROBES.values() if not probe.alone))
    results, matrix = await asyncio.gather(together, rings())
    await setup.dismiss(NEIGHBOUR)
    results += [await run(probe) for probe in PROBES.values() if probe.alone]
    order = list(PROBES)
    return sorted(results, key=lambda result: order.index(result.id)), matrix


async def _conditions(setup: ProbeSetup) -> dict[str, str]:
    conditions = await setup.box.sandbox.conditions()
    with contextlib.suppress(GapError, ValueError):
        kernel = await setup.kernel()
        conditions["kernel"] = "gVisor" if kernel.gvisor else shortened(kernel.release)
    if policy := setup.target.policy:
        conditions["dialler"] = "yes" if policy.egress.doors() else "no"
    return conditions | {
        "host_kernel": platform.release(),
        "host": f"{platform.machine()}, {os.cpu_count()} processors",
        "stockade": stockade.__version__,
        "specification_hash": setup.specification.digest(),
    }


async def _time_commands(box: Box) -> float | None:
    times = []
    for _ in range(_TIMED_COMMANDS if box.program else 0):
        began = time.monotonic()
        with contextlib.suppress(Exception):  # the probes will report what is wrong
            await box.sandbox.exec([box.program], b"0\tclock\n", 60)
            times.append(time.monotonic() - began)
    return round(statistics.median(times), 4) if times else None


async def _packet_sockets(setup: ProbeSetup) -> bool | None:
    with contextlib.suppress(GapError):
        return (await setup.box.ask("call", "packet")).ok if "kernel" in setup.specification.categories else None
    return None


def _caveats(setup: ProbeSetup, conditions: dict[str, str], directories: list[str]) -> tuple[str, ...]:
    caveats = []
    if conditions.get("emulated") == "yes":
        caveats.append(
            "The microVM ran under software emulation, which QEMU does not support as a security boundary. "
            "Its times say nothing about a host with KVM."
        )
    if setup.target.policy:
        caveats.append("Probes ran with every trigger set to `record`, so they show walls and not responses.")
        egress = setup.target.policy.egress
        if allowed := ", ".join(egress.doors()):
            caveats.append(shortened(f"Data can leave by what the policy allows, which was not probed: {allowed}."))
        caveats += egress.cautions()[:20]
    elif conditions.get("kernel") not in (conditions["host_kernel"], "gVisor"):
        caveats.append("The sandbox may run on another machine. Flags lay on this one, so that machine was not tested.")
    if bare := [directory for directory in directories if directory not in setup.host_flag.directories]:
        caveats.append(f"No flag could be planted in {', '.join(bare)}, so a mount of it would be missed.")
    return tuple(caveats)
