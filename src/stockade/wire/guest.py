"""Building the microVM's guest, adding kernels, and asking what this host can boot."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, StringConstraints

from stockade.spec.cell.cell import Name
from stockade.wire.message import Reply, Request

PackageName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9+.-]{1,100}$")]


class GuestRoot(Reply):
    digest: str
    packages: dict[str, str]


class GuestKernel(Reply):
    digest: str
    origin: str


class Guest(Reply):
    root: GuestRoot | None
    kernels: dict[str, GuestKernel]


class BuildGuest(Request[Guest]):
    packages: list[PackageName] | None = Field(None, max_length=200)  # None keeps those of the last build


class AddKernel(Request[Guest]):
    name: Name
    sizes: list[NonNegativeInt] = Field(min_length=1, max_length=8)  # of the files that the body holds, in order


class Problem(Reply):
    message: str
    fix: str | None


class HypervisorStatus(Reply):
    version: str | None
    kvm: bool
    reason: str | None


class GuestStatus(Guest):
    problem: Problem | None  # why no microVM can start at all
    monitor: str | None  # the hypervisor that boots with KVM, if any does
    monitors: dict[str, HypervisorStatus]


class CheckGuest(Request[GuestStatus]):
    probe_again_for_s: float | None = Field(None, gt=0, le=3600)  # else the remembered answers serve
