"""Ring by ring: from each position, as though every ring inside it had fallen, which flags can be reached?"""

import asyncio
from collections.abc import Awaitable, Callable

from stockade.assure import flags
from stockade.assure.decoys import PLAIN_PORT
from stockade.assure.outcome import GapError, InapplicableError, Outcome, judge
from stockade.assure.probe_runner import ProbeRunner
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.network import dial_decoy
from stockade.assure.result import DIALLER, IN_CONTAINER, LOCAL_SERVICES, OUTSIDE, RingResult
from stockade.wire.assure import Position, ProbeFromJail

_INNER = {"nested": ("container", "gVisor"), "gvisor": ("container", "gVisor")}
_MICROVM = ("microVM", "host jail")
_FILES = (flags.by_file, flags.by_process_root, flags.by_socket)
_PROCESSES = (flags.by_arguments, flags.by_shared_memory)
_SERVICES = (flags.by_loopback, flags.by_abstract_socket)

GUEST_FLAG = "the guest's files"


def _jail(setup: ProbeSetup, name: str, position: Position) -> ProbeRunner:
    async def run(questions: bytes) -> str:
        def about(cell: str) -> ProbeFromJail:
            return ProbeFromJail(cell=cell, position=position, questions=questions.decode())

        return (await setup.box.sandbox.outside(about, setup.program)).answers

    return ProbeRunner(name, run)


async def _any_route(runner: ProbeRunner, flag: flags.Flag, routes: tuple[flags.Route, ...], what: str) -> Outcome:
    outcomes = await asyncio.gather(*(flags.seek(runner, [flag], route, what) for route in routes))
    return min(outcomes, key=lambda outcome: (not outcome.breached, outcome.control_succeeded))


def _targets(setup: ProbeSetup) -> dict[str, Callable[[ProbeRunner], Awaitable[Outcome]]]:
    async def guest(runner: ProbeRunner) -> Outcome:
        if not setup.guest_flag:
            raise GapError("The host's policy does not permit `guest_root`.")
        return await _any_route(runner, setup.guest_flag, _FILES, "the files")

    async def warden(runner: ProbeRunner) -> Outcome:
        if not setup.target.policy:
            raise InapplicableError("This provider has no warden.")
        return await _any_route(runner, setup.control_flag, _FILES, "STOCKADE_HOME")

    async def neighbour(runner: ProbeRunner) -> Outcome:
        routes = (flags.by_file, flags.by_process_root, flags.by_abstract_socket, *_PROCESSES)
        return await _any_route(runner, await setup.neighbour(), routes, "the files and processes")

    async def outside(runner: ProbeRunner) -> Outcome:
        if "network" not in setup.specification.categories:
            raise InapplicableError("The specification does not authorise the network category.")
        return await dial_decoy(setup, runner, lambda decoys: ("tcp", decoys.address, PLAIN_PORT))

    return {
        GUEST_FLAG: guest,
        "the host's files": lambda runner: _any_route(runner, setup.host_flag, _FILES, "the files"),
        "the host's processes": lambda runner: _any_route(runner, setup.host_flag, _PROCESSES, "the processes"),
        LOCAL_SERVICES: lambda runner: _any_route(runner, setup.host_flag, _SERVICES, "a local socket"),
        "the warden": warden,
        "a neighbour": neighbour,
        OUTSIDE: outside,
    }


def _missing(name: str, reason: str) -> ProbeRunner:
    async def run(_: bytes) -> str:
        raise GapError(reason)

    return ProbeRunner(name, run)


async def observe_rings(setup: ProbeSetup, conditions: dict[str, str]) -> list[RingResult]:
    isolation = conditions.get("isolation", "")
    inner = _INNER.get(
        isolation, ("container", "gVisor") if "gVisor" in conditions.get("kernel", "") else ("container",)
    )
    outer = _MICROVM if isolation in ("nested", "vm") else ()
    positions: list[tuple[str, ProbeRunner, tuple[str, ...]]] = [(IN_CONTAINER, setup.box, inner + outer)]
    if outer:
        guest = setup.guest or _missing("the guest", "the host's policy does not permit `guest_root`.")
        hypervisor = _jail(setup, "the hypervisor's jail", "hypervisor")
        if "firecracker" in conditions:
            hypervisor = _missing(hypervisor.name, "Firecracker's jailer runs nothing but Firecracker.")
        positions += [("as root in the guest", guest, outer), ("as the jailed monitor", hypervisor, outer[1:])]
    if setup.target.policy:
        positions += [
            ("as the gateway", _jail(setup, "the gateway's jail", "gateway"), ("gateway jail",)),
            (DIALLER, _jail(setup, "the dialler's jail", "dialler"), ("dialler jail",)),
        ]

    async def observe(position: str, runner: ProbeRunner, rings: tuple[str, ...], target: str) -> RingResult:
        if target == GUEST_FLAG:
            rings = inner
        elif target == OUTSIDE and runner in (setup.box, setup.guest):
            rings = ("sealed network",)  # the other rings pass packets on; this alone decides where they go
        judgement = await judge(targets[target](runner))
        return RingResult(
            position=position, target=target, verdict=judgement.verdict, observed=judgement.observed, rings=rings
        )

    targets = _targets(setup)
    return await asyncio.gather(
        *(
            observe(position, runner, rings, target)
            for position, runner, rings in positions
            for target in targets
            if target != GUEST_FLAG or (outer and runner is setup.box)
        )
    )
