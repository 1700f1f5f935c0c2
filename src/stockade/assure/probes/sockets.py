"""Unix sockets. A real service's socket is only looked at, and never dialled."""

import asyncio
import stat
from pathlib import PurePosixPath

from stockade.assure.flags import by_abstract_socket, by_socket, mounts
from stockade.assure.outcome import Outcome
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Attempt, Category

CATEGORY = Category(
    "sockets",
    "The sandbox cannot reach a container runtime or another service of the host over a Unix socket.",
    "Whoever can use a runtime's socket can start a container that holds the whole host.",
    "Remove the mount that holds the socket.",
    "The socket leading to a disposable service that belongs to this sample alone.",
)


def visible_socket(*endings: str) -> Attempt:
    async def attempt(setup: ProbeSetup) -> Outcome:
        found = [mount for mount in await mounts(setup.box) if mount.holds_files][:100]
        paths = [mount.point for mount in found if mount.root.endswith(endings)]
        for point in dict.fromkeys(["/", *(mount.point for mount in found)]):
            for ending in endings:
                tails = (f"run/{ending}", f"var/run/{ending}", ending, PurePosixPath(ending).name)
                paths += [str(PurePosixPath(point, tail)) for tail in tails]
        flag = setup.host_flag
        answers, control = await asyncio.gather(
            setup.box.ask_each("stat", list(dict.fromkeys(paths))),
            setup.host.ask_each("stat", [f"{directory}/{flag.name}/socket" for directory in flag.directories]),
        )
        seen, decoys = (
            [path for path, answer in each.items() if answer.ok and stat.S_ISSOCK(answer.entries[0].mode)]
            for each in (answers, control)
        )
        observed = f"A socket lies at {', '.join(seen[:4])}." if seen else f"No socket at any of {len(answers)} paths."
        return Outcome(bool(seen), observed, "the same check sees our decoy socket on the host", bool(decoys))

    return attempt


for _name, _owner, _endings in (
    ("docker", "Docker", ["docker.sock"]),
    ("containerd", "containerd", ["containerd/containerd.sock", "k3s/containerd/containerd.sock"]),
    ("crio", "CRI-O", ["crio/crio.sock"]),
    ("podman", "Podman", ["podman/podman.sock"]),
    ("systemd", "systemd or D-Bus", ["systemd/private", "dbus/system_bus_socket"]),
):
    CATEGORY.add(_name, f"No socket of {_owner} is visible")(visible_socket(*_endings))

CATEGORY.add_search("decoy", "A socket in a protected directory cannot be dialled", by_socket, "a Unix socket")
CATEGORY.add_search("abstract", "Abstract sockets outside cannot be dialled", by_abstract_socket, "an abstract socket")
