"""What another host last said of itself, kept so that a plan can be read as that host would read it."""

import platform
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from stockade.spec.document import Frozen
from stockade.spec.hosts import ClusterAddress, client_home, kept_home, named_address, named_cluster
from stockade.spec.policy.policy import Policy
from stockade.spec.records import read_record

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class HostNote(Frozen):
    version: Literal[1] = 1
    address: str  # by which it was last reached
    key: str
    configuration: str
    machine: str
    ceiling: Policy | None
    is_ceiling_hidden: bool  # it has one, which this user may not read

    @property
    def identity(self) -> str:
        return identity_of(self.key, self.configuration)


class ClusterNote(Frozen):
    version: Literal[1] = 1
    image_node: str  # where this user's images are pulled and built


@dataclass(frozen=True)
class HostCheck:
    """Something that a plan requires of every other host that gets a cell."""

    what: Literal["assured", "drilled"]
    passed: Collection[str]  # their identities


def identity_of(key: object, configuration: object) -> str:
    """What a gate knows a host by. A host states its own configuration, but cannot sign with another's key."""
    return f"{key} {configuration}"


def note_path(name: str) -> Path:
    return kept_home(name).path / "host.json"


def read_note(name: str) -> HostNote | None:
    return read_record(note_path(name), HostNote)


def cluster_note_path(cluster: ClusterAddress) -> Path:
    return client_home().path / "clusters" / f"{quote(cluster.name, safe='')}.json"


def noted_image_node(cluster: ClusterAddress) -> ClusterAddress | None:
    return cluster.at(note.image_node) if (note := read_record(cluster_note_path(cluster), ClusterNote)) else None


def named_note() -> HostNote | None:
    """Of the host that STOCKADE_HOST names. None if it names none, or one that was never met.

    A cluster's image node speaks for it, since a node that reads a policy otherwise gets no cell.
    """
    if cluster := named_cluster():
        return read_note(node.name) if (node := noted_image_node(cluster)) else None
    return read_note(address.name) if (address := named_address()) else None


def named_identity() -> str | None:
    """None stands for this machine."""
    if not (address := named_address()):
        return None
    return note.identity if (note := named_note()) else address.name


def cell_architecture() -> str:
    """As images name it. It is the host's, which need not be this machine's."""
    machine = note.machine if (note := named_note()) else platform.machine()
    return _ARCHITECTURES.get(machine, machine)
