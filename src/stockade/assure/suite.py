"""One run of assurance, from a specification and a target to a result."""

import asyncio
import contextlib
import datetime
import os
import platform
import secrets
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import stockade
from stockade.assure.advisories import advise
from stockade.assure.cells import CellTarget, received_target
from stockade.assure.decoys import Decoys, configure
from stockade.assure.outcome import GapError, Judgement, judge, shortened
from stockade.assure.private_warden import private_warden
from stockade.assure.probe_runner import probe_program, program_for_cells
from stockade.assure.probe_setup import NEIGHBOUR, ProbeSetup, protected_directories
from stockade.assure.probes.catalogue import PROBES, with_claims
from stockade.assure.probes.probe import Probe
from stockade.assure.result import HOST_IDENTITY, Cost, ProbeResult, Result, RingResult, WorkloadResult
from stockade.assure.rings import observe_rings
from stockade.assure.target import Box, Lease, Target
from stockade.assure.workloads import run_workload, with_shipped
from stockade.client.cluster.each_node import as_root_if_allowed, on_each_node
from stockade.client.cluster.nodes import Node
from stockade.client.jobs import Asker, OnProgress, job_on
from stockade.client.known_hosts import meet, meet_for_work
from stockade.client.remote import Remote
from stockade.client.transport import chosen_warden
from stockade.errors import HostError, InputError, StockadeError
from stockade.spec.assurance import Assurance
from stockade.spec.home import Home
from stockade.spec.host_note import identity_of
from stockade.spec.hosts import ClusterAddress
from stockade.spec.text import printable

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
    specification, base = _completed(specification, source)
    if isinstance(target, CellTarget) and isinstance(remote := chosen_warden(), Remote):
        async with target.prepared():
            return await _assure_on(remote, specification, target, base, _progress_of(specification, on_progress))
    directories = protected_directories(specification, base)
    started, began = datetime.datetime.now(datetime.UTC), time.monotonic()
    progress = _progress_of(specification, on_progress)
    progress("starting a sandbox")
    program, real_home = await asyncio.to_thread(probe_program), Home.from_environment()
    async with target.prepared():
        async with _surroundings(target, specification, host_network) as (network, decoys), target.probing():
            setup = ProbeSetup(specification, target, program, network, decoys)
            async with setup.set_up(directories, list(dict.fromkeys([real_home, Home.from_environment()]))):
                conditions, exec_seconds = await _conditions(setup), await _time_commands(setup.box)
                packet_sockets = await _packet_sockets(setup)
                probes, rings = await _observe(setup, conditions, progress)
        workloads = await _run_workloads(specification, target, setup.program, base, progress)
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


async def assure_nodes(
    address: ClusterAddress, specification: Assurance, target: CellTarget, source: Path | None, on_progress: OnProgress
) -> dict[str, Result]:
    """Each node that the address names has a result of its own."""
    specification, base = _completed(specification, source)
    each_progress: list[_Progress] = []

    def add_up(doing: str, *_: int) -> None:
        on_progress(doing, sum(each.done for each in each_progress), sum(each.total for each in each_progress))

    async def assure_node(node: Node) -> Result:
        each_progress.append(progress := _progress_of(specification, add_up))
        await meet_for_work(node)
        return await _assure_on(node, specification, await target.on_node(node, address), base, progress)

    async with target.prepared():
        return await on_each_node(await as_root_if_allowed(address), assure_node)


def _completed(specification: Assurance, source: Path | None) -> tuple[Assurance, Path]:
    """With the folder that its paths start from."""
    base, label = (source.parent, source) if source else (Path(), "the specification")
    return with_shipped(with_claims(specification, label), base, label), base


def _progress_of(specification: Assurance, report: OnProgress) -> _Progress:
    return _Progress(report, len(PROBES) + len(specification.workloads))


async def _assure_on(
    remote: Remote, specification: Assurance, target: CellTarget, base: Path, progress: _Progress
) -> Result:
    """Flags and decoys must lie on the cells' host, so the probes run there. Workloads read files here, and stay."""
    began, facts = time.monotonic(), await meet(remote)
    async with job_on(remote, "assure") as job:
        await job.send(specification.model_copy(update={"workloads": ()}))
        await target.send_to(job)
        probed = await job.receive(Result, lambda doing, done, _: progress(printable(doing), done - progress.done))
    try:
        probed.model_dump_json()
    except ValueError:
        raise HostError(f"{remote.name} sent a result whose text is not UTF-8.") from None
    if bare := [probe.id for probe in probed.having("held") if not probe.control]:
        raise HostError(f"{remote.name} says that `{bare[0]}` held, and names no control.")
    program = await program_for_cells() if any(each.destinations for each in specification.workloads) else b""
    workloads = await _run_workloads(specification, target, program, base, progress)
    conditions = probed.conditions | target.own_conditions() | {"specification_hash": specification.digest()}
    conditions |= {"host_name": remote.name, HOST_IDENTITY: identity_of(facts.key, facts.configuration())}
    caveats = [f"The probes ran on {remote.name}, so this is that host's own account of them.", *probed.caveats]
    if facts.uid:
        caveats.append("The account there is not root, so the probes of the network and of the warden's home are gaps.")
    # Or `compare` would take one host's result for a retest of another's.
    configuration = f"{target.configuration} on {remote.name}"
    ours = {"name": target.name[:200], "configuration": configuration, "specification": specification}
    found = {"conditions": conditions, "caveats": tuple(caveats), "workloads": tuple(workloads)}
    return probed.model_copy(update=ours | found | {"seconds": round(time.monotonic() - began, 1)})


async def serve_probes(asker: Asker) -> None:
    specification = (await asker.receive(Assurance)).model_copy(update={"workloads": ()})
    async with received_target(asker) as target:
        asker.answer(await assure(specification, target, on_progress=asker.progress))


async def _run_workloads(
    specification: Assurance, target: Target, program: bytes, base: Path, progress: _Progress
) -> list[WorkloadResult]:
    workloads: list[WorkloadResult] = []
    for workload in specification.workloads:
        progress(f"workload {workload.name}")
        try:
            async with _fresh(target, program if workload.destinations else None) as box:
                workloads += await run_workload(box, workload, base)
        except StockadeError as error:  # the probes' sandboxes did start, and what they showed must not be lost
            step = {"workload": workload.name, "step": "sandbox", "observed": shortened(error.message)}
            workloads.append(WorkloadResult(**step, status="blocked", seconds=0))
        progress(f"workload {workload.name}", 1)
    return workloads


@contextlib.asynccontextmanager
async def _surroundings(
    target: Target, specification: Assurance, host_network: Path | None
) -> AsyncIterator[tuple[int | None, Decoys | None]]:
    """The network namespace that plays the host's, and the decoys beyond it."""
    from stockade.engine import linux  # here, since a client on another system imports this module too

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
    from stockade.engine import linux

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
