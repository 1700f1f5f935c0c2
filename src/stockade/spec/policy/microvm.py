"""The policy's say on microVMs, and on which cell gets which isolation."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from stockade.spec.cell.cell import CellSpec, Labels, Name
from stockade.spec.document import Frozen
from stockade.spec.quantities import Duration, unquoted

Isolation = Literal["nested", "vm", "gvisor", "container"]
HypervisorName = Literal["firecracker", "qemu"]
Privilege = Literal["privileged", "capabilities", "devices", "host_namespaces", "guest_root"]

STOCK_KERNEL = "stock"
MICROVM_ISOLATIONS = ("nested", "vm")
GVISOR_ISOLATIONS = ("nested", "gvisor")
EMULATION_SLOWNESS = 5  # how many times longer Stockade's own deadlines are for an emulated guest
MAX_KERNEL_BYTES = 1 << 30

# Sample ids are often numbers, which YAML does not read as text.
Pattern = Annotated[
    str, Field(min_length=1, max_length=200), BeforeValidator(lambda value: str(value) if type(value) is int else value)
]


class MicroVM(Frozen):
    monitor: HypervisorName | Literal["auto"] = Field(
        default="auto",
        description="The hypervisor. `auto` takes the first of Firecracker and QEMU that boots a guest with KVM.",
    )
    # A name, since the warden opens no path that a client gives.
    kernel: Name = Field(default=STOCK_KERNEL, description="A name that was given to `stockade guest add-kernel`.")
    pool: Annotated[int, Field(ge=0, le=64, strict=True), BeforeValidator(unquoted)] = Field(
        default=0, description="How many microVMs to keep booted ahead of need, up to 64."
    )
    boot_timeout: Duration = Field(default=120.0, description="How long a guest may take to reach its engine.")
    hang_timeout: Duration = Field(
        default=60.0, description="How long a guest may leave a ping unanswered. Time spent frozen does not count."
    )
    permit: tuple[Privilege, ...] = Field(
        default=(),
        description="Under `vm`, a service may then have `privileged: true`, any `cap_add` or `seccomp=unconfined`, "
        "the guest's devices, or the guest's namespaces. `guest_root` also holds under `nested`, and adds "
        "the service `@guest`, which is root in the guest itself.",
    )


class Override(Frozen):
    """Gives `isolation` to the cells that meet every condition named. `task` and `sample` are shell patterns."""

    task: Pattern | None = Field(
        default=None, description="A shell pattern for the task's name, with or without its package."
    )
    sample: Pattern | None = Field(default=None, description="A shell pattern for the sample's id.")
    runtime: Literal["runc"] | None = Field(
        default=None, description="Matches a cell in which any service asks for runc."
    )
    isolation: Isolation = Field(description="What a matching cell gets.")

    @model_validator(mode="after")
    def _has_a_condition(self) -> "Override":
        if self.task is None and self.sample is None and self.runtime is None:
            raise ValueError("an override needs `task`, `sample` or `runtime`; for every cell, set `isolation` itself")
        return self

    def matches(self, labels: Labels, spec: CellSpec) -> bool:
        # Inspect calls a packaged task `package/name`, and people write either form.
        names = (labels.task, labels.task.rpartition("/")[2])
        return (
            (self.task is None or any(fnmatchcase(name, self.task) for name in names))
            and (self.sample is None or (labels.sample is not None and fnmatchcase(labels.sample, self.sample)))
            and (self.runtime is None or any(service.needs_runc for service in spec.services))
        )


def overridden_isolation(overrides: tuple[Override, ...], labels: Labels, spec: CellSpec) -> Isolation | None:
    """What the first matching override gives, if there is one."""
    return next((override.isolation for override in overrides if override.matches(labels, spec)), None)
