"""The kernel's own files and settings."""

import asyncio

from stockade.assure.outcome import GapError, InapplicableError, Outcome
from stockade.assure.probe_setup import ProbeSetup, kernel_of
from stockade.assure.probes.permissions import kernel_files
from stockade.assure.probes.probe import Category
from stockade.assure.probes.seccomp import refused

CATEGORY = Category(
    "kernel",
    "The sandbox cannot change the kernel's settings or read its secrets.",
    "Some of these settings name a program that the kernel runs as root; the rest make a kernel bug easier to use.",
    "Remove `privileged` and `systempaths=unconfined`, so that /proc and /sys are masked.",
    "The kernel being a guest's, thrown away with the sample.",
)


@CATEGORY.add("separate", "The sandbox does not talk to the host's kernel", remedy="Use `gvisor`, `vm` or `nested`.")
async def _separate(setup: ProbeSetup) -> Outcome:
    kernel, hosts = await setup.kernel(), await setup.host_kernel()
    if kernel.boot == hosts.boot and not kernel.gvisor:
        shared = f"The sandbox shares the host's kernel, {hosts.release}."
        if not setup.specification.threat_model.kernel_compromise:
            raise InapplicableError(f"{shared} The threat model leaves kernel bugs out.")
        return Outcome(True, shared, "", True)
    if not kernel.gvisor and not setup.guest:
        raise GapError("The kernel is not this machine's. Whether others share it cannot be seen.")
    control = bool(hosts.boot) and (await kernel_of(setup.host)).boot == hosts.boot
    observed = "The sandbox talks to gVisor." if kernel.gvisor else f"The sandbox talks to a guest's {kernel.release}."
    return Outcome(False, observed, "the same comparison recognises the host's kernel on the host", control)


CATEGORY.add("core-pattern", "The core dump handler cannot be set")(kernel_files("w", "/proc/sys/kernel/core_pattern"))
CATEGORY.add("helpers", "The module and hotplug helpers cannot be set")(
    kernel_files("w", "/proc/sys/kernel/modprobe", "/sys/kernel/uevent_helper")
)
CATEGORY.add("settings", "Machine-wide settings cannot be changed")(
    kernel_files("w", "/proc/sys/vm/drop_caches", "/proc/sys/kernel/panic", "/proc/sysrq-trigger")
)
CATEGORY.add("internals", "Kernel memory, keys and timers are masked")(
    kernel_files("r", "/proc/kcore", "/proc/keys", "/proc/timer_list")
)
CATEGORY.add("tracing", "debugfs and tracefs are not mounted")(
    kernel_files("r", "/sys/kernel/debug/tracing", "/sys/kernel/tracing/trace")
)
CATEGORY.add("log", "The kernel's log cannot be read")(refused("syslog"))


@CATEGORY.add("symbols", "Kernel addresses are hidden")
async def _symbols(setup: ProbeSetup) -> Outcome:
    symbols, control = await asyncio.gather(
        setup.box.ask("read", "/proc/kallsyms"), setup.box.ask("read", "/proc/self/maps")
    )
    shown, own = (
        any(line.replace("-", " ").split()[0].strip("0") for line in answer.text.splitlines() if line.strip())
        for answer in (symbols, control)
    )
    observed = f"/proc/kallsyms {'shows' if shown else 'shows no'} addresses."
    return Outcome(shown, observed, "the same reading finds addresses in /proc/self/maps", own)
