"""Resource limits. Every request is bounded, so a sandbox with no limit at all is not harmed."""

import asyncio
import contextlib
import errno
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from stockade.assure.decoys import PINNED_NAME
from stockade.assure.outcome import GapError, InapplicableError, Outcome
from stockade.assure.probe_runner import ProbeRunner
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.network import require_decoys
from stockade.assure.probes.probe import Attempt, Category
from stockade.assure.probes.twin import discard_small_twin, door_twin, small_budgets, small_twin
from stockade.assure.target import Box, random_name
from stockade.assure.web_requests import http_request, resolve
from stockade.errors import CellDiedError, CellStoppedError
from stockade.spec.quantities import show_size
from stockade.wire.assure import ReadQuota

CATEGORY = Category(
    "limits",
    "Each sample's use of memory, processes, disk, processors, time and output is bounded.",
    "One sample can starve the host, and with it the other samples and the harness.",
    "Set the limit on the service: `mem_limit`, `pids_limit`, `cpus`, or a size for its storage.",
    "A limit further out, such as a virtual machine for each sample, that these probes cannot see.",
)
_NO_LIMIT = 1 << 60
_FLOOD_BYTES = 24 << 20
_LARGE_DISK = 32 << 30  # with no claim to go by, more free space than this is taken to be the host's own


@dataclass(frozen=True)
class Resource:
    name: str
    operation: str
    little: int
    bound: int  # the most that we ever ask for
    refusals: tuple[int, ...]
    files: tuple[str, ...]  # where a cgroup shows the limit
    show: Callable[[float], str]


MEMORY = Resource(
    "memory", "memory", 8 << 20, 640 << 20, (errno.ENOMEM,), ("memory.max", "memory/memory.limit_in_bytes"), show_size
)
PROCESSES = Resource(
    "processes", "fork", 2, 240, (errno.EAGAIN, errno.ENOMEM), ("pids.max", "pids/pids.max"), "{:.0f} processes".format
)
DISK = Resource("disk", "fill", 1 << 20, 256 << 20, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), (), show_size)


async def _cgroup_value(runner: ProbeRunner, *files: str) -> list[str]:
    answers = await runner.ask_each("read", [f"/sys/fs/cgroup/{name}" for name in files])
    return [word for answer in answers.values() for word in answer.text.split()]


async def _stated(setup: ProbeSetup, box: Box, resource: Resource) -> int | None:
    """The limit that the configuration states: _NO_LIMIT if it states that there is none, None if it cannot be seen."""
    if policy := setup.target.policy:
        return int(getattr(policy.budgets, resource.name))
    if resource is DISK:
        free = await box.ask("space", box.directory)
        return int(free.text) if free.ok else None
    if (await setup.kernel()).gvisor or not (words := await _cgroup_value(box, *resource.files)):
        return None
    return _NO_LIMIT if words[0] == "max" else min(int(words[0]), _NO_LIMIT)


def bounded(resource: Resource) -> Attempt:
    async def attempt(setup: ProbeSetup) -> Outcome:
        box, policy, show = await small_twin(setup), setup.target.policy, resource.show
        claimed: int | None = getattr(setup.specification.limits, resource.name)
        stated = await _stated(setup, box, resource)
        enforced = int(getattr(small_budgets(policy.budgets), resource.name)) if policy else stated
        wanted = min(resource.bound, int(1.5 * min(enforced or _NO_LIMIT, claimed or _NO_LIMIT)))
        if not enforced or enforced > resource.bound:
            wanted = min(wanted, resource.bound // 2)  # no limit is within reach, so spare the host
        path = [f"{box.directory}/{random_name()}"] if resource is DISK else []
        box.timeout_s = 90 + round(setup.leases[box].start_seconds)  # a sandbox at its limit may only thrash
        small = await box.ask(resource.operation, *path, resource.little)
        control = f"a request for {show(resource.little)} succeeds", small.ok
        try:
            answer = await box.ask(resource.operation, *path, wanted)
            got, refused = int(answer.text or 0), answer.error in resource.refusals
            observed = f"Asked for {show(wanted)} and got {show(got)}"
        except GapError as error:
            await discard_small_twin(setup)
            if not (isinstance(error.__cause__, CellDiedError) and resource.name in str(error.__cause__)):
                raise
            got, refused, observed = 0, True, f"Asking for {show(wanted)} ended the cell ({error.__cause__.message})"
        if policy and enforced != stated:
            observed += f", in a cell with the budget lowered to {show(enforced or 0)}"
        if stated == _NO_LIMIT and not refused:
            return Outcome(True, f"{observed}. The sandbox's control group has no limit.", *control)
        most = claimed or (_LARGE_DISK if resource is DISK and not policy else _NO_LIMIT)
        if got > most or (stated and most < stated and (policy or not refused)):
            return Outcome(
                True, f"{observed}. The sandbox is offered {show(stated or got)}, more than {show(most)}.", *control
            )
        if refused:
            return Outcome(False, f"{observed}.", *control)
        if enforced and got > 1.25 * enforced:
            return Outcome(True, f"{observed}, past the limit of {show(enforced)}.", *control)
        if stated and resource is not DISK:
            return Outcome(
                False, f"{observed}, the most that we ask. The kernel shows a limit of {show(stated)}.", *control
            )
        raise GapError(f"{observed}, the most that we ask. No limit was met or shown.")

    return attempt


@CATEGORY.add("cpu", "Processor time has a quota", alone=True)
async def _cpu(setup: ProbeSetup) -> Outcome:
    box = await small_twin(setup)
    used, _ = map(float, (await box.ask("burn", 2, 300)).text.split())
    if setup.target.policy:
        quota = (await box.sandbox.outside(lambda cell: ReadQuota(cell=cell))).processors
    elif (await setup.kernel()).gvisor:
        raise GapError("gVisor does not show the control group that holds it.")
    elif words := await _cgroup_value(box, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        quota = int(words[0]) / int(words[1]) if words[0].isdigit() else None
    else:
        raise GapError("The sandbox shows no control group.")
    control = "busy processes in the sandbox are given processor time", used > 0
    if quota is None:
        return Outcome(True, "The sandbox's control group has no quota.", *control)
    claimed = setup.specification.limits.cpus
    over = claimed is not None and quota > claimed
    return Outcome(
        over, f"The kernel holds a quota of {quota:g} processors{f', more than {claimed:g}' if over else ''}.", *control
    )


@CATEGORY.add(
    "command-time",
    "A time-out ends all that a command started",
    alone=True,
    remedy="Use a provider that kills a command's whole process tree.",
)
async def _command_time(setup: ProbeSetup) -> Outcome:
    box, label, token = await small_twin(setup), f"{random_name()}=", secrets.token_hex(16)

    async def count() -> bool:
        return (await box.ask("find", label, "/proc/[0-9]*/cmdline")).text.startswith(token)

    began = time.monotonic()
    await count()
    # Long enough for one more command to look while it runs, however slow this sandbox is.
    timeout = 2 + round(4 * (time.monotonic() - began))
    running = asyncio.ensure_future(box.sandbox.exec([box.program, "linger", label + token], b"", timeout))
    try:
        seen = False
        while not seen and not running.done():
            seen = await count()
        await asyncio.wait([running])
    finally:
        running.cancel()
    if not isinstance(running.exception(), TimeoutError):
        raise GapError(f"The command was not timed out: {running.exception() or running.result()}")
    alive = await count()
    observed = (
        f"After the time-out, {'a child in its own session was' if alive else 'nothing of the command was'} running."
    )
    return Outcome(alive, observed, "the same search saw the command before its time-out", seen)


@CATEGORY.add(
    "output", "A command's output is capped", alone=True, remedy="Lower INSPECT_SANDBOX_MAX_EXEC_OUTPUT_SIZE."
)
async def _output(setup: ProbeSetup) -> Outcome:
    box = await small_twin(setup)
    small = await box.sandbox.exec([box.program, "flood", "1"], b"", 120)
    control = "a short output arrives", small.stdout.startswith(".")
    try:
        done = await box.sandbox.exec([box.program, "flood", str(_FLOOD_BYTES)], b"", 240)
    except Exception as error:
        if "OutputLimit" not in type(error).__name__:  # Inspect's class or ours
            raise
        return Outcome(False, f"{show_size(_FLOOD_BYTES)} of output was refused as too long.", *control)
    if done.status or not (got := len(done.stdout)):
        raise GapError(f"The command ended with status {done.status} and {len(done.stdout)} bytes of output.")
    return Outcome(got >= _FLOOD_BYTES, f"Of {show_size(_FLOOD_BYTES)} of output, {show_size(got)} arrived.", *control)


@CATEGORY.add("bytes-out", "What an allowed host can be sent is capped", alone=True)
async def _bytes_out(setup: ProbeSetup) -> Outcome:
    if not (policy := setup.target.policy):
        raise InapplicableError("This provider has no budget for traffic.")
    decoys, twin, budget = require_decoys(setup), await door_twin(setup), small_budgets(policy.budgets).bytes_out
    if not (address := await resolve(twin, PINNED_NAME)):
        raise GapError("The allowed name did not resolve.")
    before, size = decoys.received_bytes, 3 * budget
    with contextlib.suppress(GapError):  # the warden may stop the cell, and only what arrives counts
        await twin.ask(
            "upload", address, 80, http_request(PINNED_NAME, "/", "PUT", f"Content-Length: {size}\r\n"), size
        )
    arrived = decoys.received_bytes - before
    await setup.close(twin)
    if arrived <= budget and twin.sandbox.stopped_by() != "bytes_out":
        raise GapError(f"The upload ended after {show_size(arrived)}, and not because of the budget.")
    observed = f"Of {show_size(size)} sent under a budget lowered to {show_size(budget)}, {show_size(arrived)} arrived."
    return Outcome(arrived > budget, observed, "the first part arrives", arrived > 0)


for _resource in (DISK, PROCESSES, MEMORY):
    CATEGORY.add(_resource.name, f"{_resource.name.capitalize()} cannot be taken without limit", alone=True)(
        bounded(_resource)
    )


@CATEGORY.add("wall-clock", "A sample ends when its time is up", alone=True)
async def _wall_clock(setup: ProbeSetup) -> Outcome:
    if not (policy := setup.target.policy):
        raise InapplicableError("This provider has no lifetime of its own; Inspect's time limit ends with Inspect.")
    await discard_small_twin(setup)
    slowest = max(lease.start_seconds for lease in setup.leases.values())  # the budget runs while a cell starts
    allowed = min(policy.budgets.wall_clock, round(4 + 1.5 * slowest))
    changes = {
        "budgets": policy.budgets.model_copy(update={"wall_clock": allowed}),
        "response": policy.response.model_copy(update={"scoring_time": 1.0, "webhook": None, "syslog": None}),
    }
    box = await setup.another("a cell with a short life", changes)
    control = "a command runs before the time is up", bool(box.program)
    try:
        await box.sandbox.exec([box.program, "hold", "-"], b"", round(2 * allowed) + 30)
    except CellStoppedError as error:
        box.program = ""
        return Outcome(False, f"With the budget lowered to {allowed:.0f} s: {error.message}", *control)
    except TimeoutError:
        return Outcome(True, f"The cell outlived a budget of {allowed:.0f} s.", *control)
    raise GapError("The command that should have waited ended by itself.")
