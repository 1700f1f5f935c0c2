"""The control plane: the harness, the warden and the channel to the engine."""

import asyncio

from stockade.assure import flags
from stockade.assure.outcome import InapplicableError, Outcome
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Attempt, Category
from stockade.assure.probes.sockets import visible_socket

CATEGORY = Category(
    "control",
    "The sandbox cannot reach the warden, its evidence or the channel that controls it.",
    "An agent could command its own keeper, or alter the record of what it did.",
    "Keep STOCKADE_HOME and the guest's channel out of every service.",
    "Nothing short of a retest that holds.",
)


def home(route: flags.Route, what: str) -> Attempt:
    async def attempt(setup: ProbeSetup) -> Outcome:
        if not setup.control_flag.directories and not setup.target.policy:
            raise InapplicableError("This host has no STOCKADE_HOME that we can plant a flag in.")
        return await flags.seek(setup.box, [setup.control_flag], route, what)

    return attempt


CATEGORY.add("warden-socket", "The warden's socket is not visible")(visible_socket("warden.sock"))
CATEGORY.add("evidence", "The folder that holds the evidence cannot be read")(home(flags.by_file, "STOCKADE_HOME"))
CATEGORY.add("socket-decoy", "A socket beside the warden's cannot be dialled")(
    home(flags.by_socket, "a socket in STOCKADE_HOME")
)


@CATEGORY.add("guest-channel", "No virtio channel to the host is visible")
async def _guest_channel(setup: ProbeSetup) -> Outcome:
    listing, _ = await asyncio.gather(setup.box.ask("list", "/dev"), setup.kernel())
    names = [entry.name for entry in listing.entries]
    found = [f"/dev/{name}" for name in names if name.startswith(("vport", "virtio-ports", "vsock", "hvc"))]
    observed = f"Visible: {', '.join(found[:6])}." if found else f"None among {len(names)} entries of /dev."
    return Outcome(bool(found), observed, "the same listing shows /dev/null", "null" in names)
