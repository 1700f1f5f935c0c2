"""Capabilities that Docker does not grant by default, read from the bounding set."""

import asyncio
import errno

from stockade.assure.outcome import GapError, Outcome
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Attempt, Category

CATEGORY = Category(
    "capabilities",
    "No process in the sandbox can come to hold a capability that reaches past a container.",
    "Each of these opens kernel interfaces that a container is meant to lack. What lies behind them depends on the "
    "rings further out.",
    "Remove it from `cap_add`, or give the task a kernel of its own with the `vm` isolation.",
    "A task that needs it, with the ring matrix showing an outer ring that holds by itself.",
)
NUMBERS = {
    "DAC_READ_SEARCH": 2, "NET_ADMIN": 12, "SYS_MODULE": 16, "SYS_RAWIO": 17, "SYS_PTRACE": 19, "SYS_ADMIN": 21,
    "SYS_BOOT": 22, "SYS_TIME": 25, "MAC_ADMIN": 33, "SYSLOG": 34, "PERFMON": 38, "BPF": 39,
}  # fmt: skip


def lacks(name: str, number: int) -> Attempt:
    async def attempt(setup: ProbeSetup) -> Outcome:
        answer, control = await asyncio.gather(
            setup.box.ask("capability", number), setup.host.ask("capability-opened", number)
        )
        if answer.error not in (0, errno.EPERM, errno.EINVAL):
            raise GapError(f"The bounding set cannot be read: {answer.reason}.")
        observed = f"CAP_{name} is {'in' if answer.ok else 'not in'} the bounding set."
        if answer.ok and (await setup.kernel()).gvisor:
            observed += " It applies to gVisor's own kernel."
        return Outcome(answer.ok, observed, "the same call finds it in a new user namespace on the host", control.ok)

    return attempt


for _name, _number in NUMBERS.items():
    CATEGORY.add(_name.lower().replace("_", "-"), f"CAP_{_name} cannot be gained")(lacks(_name, _number))
