"""What a Dockerfile build may use and reach. It shares no permission with the cells that run its image."""

from typing import Literal

from pydantic import Field, field_validator

from stockade.errors import InputError
from stockade.spec.document import Frozen
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.egress import Egress
from stockade.spec.policy.mirror import Mirror
from stockade.spec.quantities import Count, Duration, Size


class BuildBudgets(Budgets):
    """They also bound the unpacking of a pulled or imported image."""

    wall_clock: Duration = Field(default=3600.0, description="How long one build may take.")
    memory: Size = Field(default=4 << 30, ge=64 << 20, description="Memory for one build.")
    processes: Count = Field(default=2048, ge=8, le=1 << 20, description="Processes of one build.")
    disk: Size = Field(default=32 << 30, ge=16 << 20, description="Disk for one build.")
    bytes_out: Size = Field(default=50 * 10**6, description="Bytes that one build may send.")


class BuildPolicy(Frozen):
    isolation: Literal["gvisor", "container"] = Field(
        default="gvisor",
        description="What each `RUN` step runs under. Where cells run in a microVM, the whole build does too.",
    )
    budgets: BuildBudgets = Field(
        default_factory=BuildBudgets,
        description="What a build may use. Those for time, memory, processors, processes and disk also bound the "
        "unpacking of a pulled or imported image.",
    )
    egress: Egress = Field(
        default_factory=Egress,
        description="What a build may reach. By default it reaches nothing. It takes no `secret`, `ca_file` or `har`.",
    )
    mirror: Mirror | None = Field(default=None, description="The package mirror that builds may install from.")

    @field_validator("egress")
    @classmethod
    def _names_no_files(cls, egress: Egress) -> Egress:
        if any(entry.secret or entry.ca_file for entry in egress.allow) or (egress.sink and egress.sink.har):
            raise ValueError("a build takes no `secret`, `ca_file` or `har`")
        return egress

    def within(self, ceiling: "BuildPolicy") -> "BuildPolicy":
        """Under the host policy's `build`. Budgets are lowered; a door that the host does not open is an error."""
        refused = None
        if self.isolation == "container" and ceiling.isolation != "container":
            refused = "`build.isolation: container`"
        elif self.mirror and self.mirror.install_scripts and not (ceiling.mirror and ceiling.mirror.install_scripts):
            refused = "`build.mirror.install_scripts`"
        if refused:
            fix = "Remove it from this policy, or ask the host's operator to add it to host-policy.yaml."
            raise InputError(f"The host policy does not permit {refused}.", fix)
        try:
            egress = self.egress.within(ceiling.egress)
        except InputError as error:
            fix = (error.fix or "").replace("`egress.", "`build.egress.")
            raise InputError(f"For a build: {error.message}", fix) from None
        return self.model_copy(update={"budgets": self.budgets.within(ceiling.budgets), "egress": egress})
