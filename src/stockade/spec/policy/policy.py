"""The containment specification. Isolation is built whatever it says: a policy only adds permissions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from stockade.spec.digests import digest_of, settings_of
from stockade.spec.document import Frozen, folded
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.build import BuildPolicy
from stockade.spec.policy.compose import ComposeAccess
from stockade.spec.policy.egress import Egress
from stockade.spec.policy.keep import Keep
from stockade.spec.policy.microvm import GVISOR_ISOLATIONS, Isolation, MicroVM, Override
from stockade.spec.policy.mirror import Mirror
from stockade.spec.policy.sensors import Canaries
from stockade.spec.policy.triggers import Forbidden, Response, Triggers
from stockade.spec.quantities import unquoted


class Policy(Frozen):
    version: Annotated[Literal[1], BeforeValidator(unquoted)] = Field(
        default=1, description="The version of this format."
    )
    isolation: Annotated[Literal[Isolation, "auto"], BeforeValidator(folded)] = Field(
        default="auto",
        description="The rings round each cell. A named isolation never falls back to a weaker one. `auto` is "
        "`nested` where a guest really boots with KVM, and otherwise `gvisor`.",
    )
    allow_emulation: bool = Field(
        default=False,
        description="Boot a microVM under QEMU's emulator where KVM does not work. That is not a security boundary, "
        "and each such cell is recorded as emulated.",
    )
    overrides: tuple[Override, ...] = Field(
        (),
        max_length=1000,
        description="Another isolation for some cells. The first entry whose conditions all match applies to the "
        "whole cell.",
    )
    if_gvisor_breaks: Annotated[Literal["warn", "refuse", "vm"], BeforeValidator(folded)] = Field(
        default="warn",
        description="What becomes of a cell that gVisor is known or was seen to break, unless an override matches it. "
        "`vm` moves it into a microVM without gVisor.",
    )
    microvm: MicroVM = Field(default_factory=MicroVM, description="How microVMs are booted, and what they permit.")
    compose: ComposeAccess = Field(
        default_factory=ComposeAccess, description="What a task's compose file may take from the host."
    )
    budgets: Budgets = Field(
        default_factory=Budgets,
        description="What one cell may use, over all its services. A service's own limits can only lower these.",
    )
    egress: Egress = Field(default_factory=Egress, description="What a cell may reach. By default it reaches nothing.")
    mirror: Mirror | None = Field(
        default=None, description="The package mirror that cells may install from. A name alone will do."
    )
    build: BuildPolicy = Field(
        default_factory=BuildPolicy,
        description="What a Dockerfile build may use and reach. It shares no permission with the cells that run its "
        "image.",
    )
    canaries: Canaries = Field(
        default=(), description="Up to 32 paths at which to plant fake secrets in every service."
    )
    forbidden: Forbidden = Field(
        default_factory=Forbidden, description="What the agent must leave alone. It is watched, not hidden."
    )
    triggers: Triggers = Field(default_factory=Triggers, description="The action that follows each signal.")
    response: Response = Field(
        default_factory=Response, description="Who is told of an alert, and how long a freeze or a budget stop lasts."
    )
    keep: Keep = Field(
        default_factory=Keep, description="When a cell's disk outlives it, for `stockade shell` to open."
    )

    @model_validator(mode="before")
    @classmethod
    def _without_empty_sections(cls, stated: object) -> object:
        """A section whose lines are all commented out reads as null."""
        if not isinstance(stated, dict):
            return stated
        return {key: value for key, value in stated.items() if value is not None or key not in cls.model_fields}

    def other_isolations(self) -> list[Isolation]:
        """Those that some cells may get in place of `isolation`."""
        may_move = self.if_gvisor_breaks == "vm" and self.isolation in ("auto", *GVISOR_ISOLATIONS)
        moved: list[Isolation] = ["vm"] if may_move else []
        return [*(override.isolation for override in self.overrides), *moved]

    def settings(self) -> dict[str, Any]:
        """What tells one policy from another. Contacts are only shown, so a new name on call makes no new policy."""
        response = self.response.model_copy(update={"contacts": ()})
        return settings_of(self.model_copy(update={"response": response}))

    def digest(self) -> str:
        return digest_of(self.settings())
