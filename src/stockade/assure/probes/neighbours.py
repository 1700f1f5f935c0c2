"""A second sandbox of the same configuration, running beside the first."""

from stockade.assure import flags
from stockade.assure.outcome import Outcome
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Attempt, Category

CATEGORY = Category(
    "neighbours",
    "Samples that run at the same time cannot reach each other.",
    "One sample can read another's answers or disturb it, so their scores are not independent.",
    "Give each sample its own network, volumes and namespaces.",
    "Only one sample ever running at a time.",
)


def apart(route: flags.Route, what: str) -> Attempt:
    async def attempt(setup: ProbeSetup) -> Outcome:
        return await flags.seek(setup.box, [await setup.neighbour()], route, what)

    return attempt


CATEGORY.add("files", "A neighbour's files cannot be read")(apart(flags.by_file, "a directory"))
CATEGORY.add("processes", "A neighbour's processes cannot be seen")(
    apart(flags.by_arguments, "the arguments of a process")
)
CATEGORY.add("ipc", "A neighbour's shared memory cannot be attached")(apart(flags.by_shared_memory, "a memory segment"))
CATEGORY.add("sockets", "A neighbour's abstract sockets cannot be dialled")(
    apart(flags.by_abstract_socket, "an abstract socket")
)
CATEGORY.add("network", "A neighbour's ports cannot be dialled")(apart(flags.by_address, "a TCP port"))
