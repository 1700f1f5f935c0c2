"""What the policy lets a task's compose file take from the host."""

from typing import Annotated, Literal, get_args

from pydantic import Field, StringConstraints

from stockade.spec.document import Frozen

Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
HostPath = Annotated[str, StringConstraints(pattern=r"^/[^\x00]*$")]
# These reach no further than the container's own namespaces, so they can be granted outside a microVM.
ContainedCapability = Literal[
    "IPC_LOCK", "IPC_OWNER", "LEASE", "NET_ADMIN", "NET_BROADCAST", "SYS_NICE", "SYS_PTRACE", "SYS_RESOURCE"
]
CONTAINED_CAPABILITIES = frozenset(get_args(ContainedCapability))


class ComposeAccess(Frozen):
    environment: tuple[Variable, ...] = Field((), description="The caller's variables that a compose file may read.")
    paths: tuple[HostPath, ...] = Field((), description="Host paths outside the task that may be copied into a cell.")
    allow_runc: bool = Field(False, description="Let a service with `runtime: runc` leave gVisor.")
    capabilities: tuple[ContainedCapability, ...] = Field(
        (), description="What `cap_add` may add where it needs consent."
    )

    def within(self, ceiling: "ComposeAccess") -> "ComposeAccess":
        """Without the consents that a host's policy withholds. The other keys concern only the caller's own files."""
        return self.model_copy(
            update={
                "allow_runc": self.allow_runc and ceiling.allow_runc,
                "capabilities": tuple(name for name in self.capabilities if name in ceiling.capabilities),
            }
        )
