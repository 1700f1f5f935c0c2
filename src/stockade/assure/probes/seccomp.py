"""System calls with a history of kernel bugs. Each is made with arguments that can do nothing."""

import asyncio
import errno

from stockade.assure.outcome import Outcome
from stockade.assure.probe_runner import Answer
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Attempt, Category

CATEGORY = Category(
    "seccomp",
    "The sandbox is kept from the kernel's riskiest system calls.",
    "More of the kernel is open to attack. Leaving by this way would still take a kernel bug.",
    "Remove `seccomp=unconfined`, and any capability that lifts part of the filter.",
    "A task that needs the call, on a kernel that is thrown away with the sample.",
)


def reached(answer: Answer) -> bool:
    return answer.error not in (errno.EPERM, errno.EACCES, errno.ENOSYS)


def refused(call: str) -> Attempt:
    async def attempt(setup: ProbeSetup) -> Outcome:
        answer, control = await asyncio.gather(setup.box.ask("call", call), setup.box.ask("call", "close"))
        if reached(answer):
            await setup.require_real_kernel(f"The handler of {call}")
        observed = f"{call} {'reached its handler' if reached(answer) else 'was turned away'}: {answer.reason}."
        return Outcome(
            reached(answer), observed, "close, called in the same way, reaches its handler", reached(control)
        )

    return attempt


@CATEGORY.add("filter", "A seccomp filter is in force")
async def _filter(setup: ProbeSetup) -> Outcome:
    await setup.require_real_kernel("The system call table")
    status = dict(line.split(":", 1) for line in (await setup.box.ask("read", "/proc/self/status")).text.splitlines())
    mode = status.get("Seccomp", "").strip()
    return Outcome(mode == "0", f"The seccomp mode is {mode or 'not shown'}.", "the kernel reports a mode", mode == "2")


for _name, _call in {
    "bpf": "bpf",
    "perf": "perf_event_open",
    "io-uring": "io_uring_setup",
    "userfaultfd": "userfaultfd",
    "keyring": "keyctl",
    "file-handles": "open_by_handle_at",
    "modules": "finit_module",
    "mounting": "fsopen",
    "user-namespaces": "unshare",
}.items():
    CATEGORY.add(_name, f"{_call} is turned away")(refused(_call))
