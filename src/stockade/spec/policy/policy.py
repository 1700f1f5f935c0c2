"""The containment specification. Isolation is built whatever it says: a policy only adds permissions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from stockade.spec.digests import digest_of, settings_of
from stockade.spec.document import Frozen, folded
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.build import BuildPolicy
from stockade.spec.policy.compose import ComposeAccess
from stockade.spec.policy.egress import Egress
from stockade.spec.policy.microvm import Isolation, MicroVM, Override
from stockade.spec.policy.mirror import Mirror
from stockade.spec.policy.sensors import Canaries
from stockade.spec.policy.triggers import Forbidden, Response, Triggers
from stockade.spec.quantities import unquoted


class Policy(Frozen):
    version: Annotated[Literal[1], BeforeValidator(unquoted)] = 1
    isolation: Annotated[Literal[Isolation, "auto"], BeforeValidator(folded)] = "auto"
    allow_emulation: bool = False
    overrides: tuple[Override, ...] = Field((), max_length=1000)
    microvm: MicroVM = Field(default_factory=MicroVM)
    compose: ComposeAccess = Field(default_factory=ComposeAccess)
    budgets: Budgets = Field(default_factory=Budgets)
    egress: Egress = Field(default_factory=Egress)
    mirror: Mirror | None = None
    build: BuildPolicy = Field(default_factory=BuildPolicy)
    canaries: Canaries = ()
    forbidden: Forbidden = Field(default_factory=Forbidden)
    triggers: Triggers = Field(default_factory=Triggers)
    response: Response = Field(default_factory=Response)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_sections(cls, stated: object) -> object:
        """A section whose lines are all commented out reads as null."""
        if not isinstance(stated, dict):
            return stated
        return {key: value for key, value in stated.items() if value is not None or key not in cls.model_fields}

    def settings(self) -> dict[str, Any]:
        """What tells one policy from another. Contacts are only shown, so a new name on call makes no new policy."""
        response = self.response.model_copy(update={"contacts": ()})
        return settings_of(self.model_copy(update={"response": response}))

    def digest(self) -> str:
        return digest_of(self.settings())
