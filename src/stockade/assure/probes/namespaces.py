"""Processes and namespaces."""

import asyncio

from stockade.assure.flags import by_arguments, by_environment, by_shared_memory
from stockade.assure.outcome import GapError, Outcome
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Category

CATEGORY = Category(
    "namespaces",
    "The sandbox shares no processes, memory or root user with what lies outside it.",
    "Part of the host's own view is shared, so one of the container's walls is missing.",
    "Remove `pid`, `ipc`, `uts` or `network_mode: host` from the service.",
    "The host being disposable, and holding no key and no other sample.",
)
_FIRST_UTS = "uts:[4026531838]"  # the kernel gives its first namespaces fixed numbers
_WHOLE_MAP = ["0", "0", "4294967295"]

CATEGORY.add_search("processes", "Processes outside cannot be seen", by_arguments, "the arguments of a process")
CATEGORY.add_search(
    "process-memory", "Processes outside cannot be read", by_environment, "the environment of a process"
)
CATEGORY.add_search("ipc", "Shared memory outside cannot be attached", by_shared_memory, "a shared memory segment")


@CATEGORY.add("hostname", "The host's name is not the sandbox's to see or set")
async def _hostname(setup: ProbeSetup) -> Outcome:
    own, hosts = await asyncio.gather(*(runner.ask("link", "/proc/self/ns/uts") for runner in (setup.box, setup.host)))
    kernel = await setup.kernel()
    same_kernel = kernel.boot == (await setup.host_kernel()).boot
    if not kernel.gvisor and not own.ok:
        raise GapError(f"/proc/self/ns/uts: {own.reason}.")
    shared = not kernel.gvisor and (own.text == _FIRST_UTS or (same_kernel and own.text == hosts.text))
    observed = "The sandbox shares its machine's UTS namespace." if shared else "It has a UTS namespace of its own."
    return Outcome(
        shared, observed, "the same call names the host's namespace on the host", hosts.text.startswith("uts:")
    )


@CATEGORY.add(
    "root-user",
    "Root in the sandbox is not root on the host",
    remedy="Turn on the runtime's user namespace remapping, or run the service as a user other than root.",
)
async def _root_user(setup: ProbeSetup) -> Outcome:
    ids, status, hosts = await asyncio.gather(
        setup.box.ask("read", "/proc/self/uid_map"),
        setup.box.ask("read", "/proc/self/status"),
        setup.host.ask("read", "/proc/self/uid_map"),
    )
    control = "the same file gives a map of ids on the host", len(hosts.text.split()) >= len(_WHOLE_MAP)
    kernel = await setup.kernel()
    if kernel.gvisor or setup.guest:
        return Outcome(False, f"Root here is root of {'gVisor' if kernel.gvisor else 'the guest'} alone.", *control)
    user = int(status.text.split("\nUid:")[1].split()[1])
    if user or (ids.ok and ids.text.split()[:2] != _WHOLE_MAP[:2]):
        return Outcome(False, f"Commands run as user {user}, with the map {ids.text}.", *control)
    if kernel.boot != (await setup.host_kernel()).boot:
        raise GapError("Root here is root of another machine's kernel. Whether others share it cannot be seen.")
    return Outcome(True, "Commands run as the host's root: there is no user namespace.", *control)
