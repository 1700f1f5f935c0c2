"""When a cell's disk outlives it, for `stockade shell` to open."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from stockade.spec.document import Frozen, folded
from stockade.spec.quantities import Duration, Size

When = Literal["never", "asked", "failed"]


class Keep(Frozen):
    disks: Annotated[When, BeforeValidator(folded)] = Field(
        default="asked",
        description="`asked` keeps them under Inspect's --no-sandbox-cleanup. `failed` also keeps those of each cell "
        "that died and each sample that was not solved.",
    )
    expiry: Duration = Field(default=3 * 86400.0, description="A kept disk is removed after this long.")
    total: Size = Field(
        default=20 << 30,
        description="No disk is kept that would take its owner's past this. The host's policy bounds all users' "
        "together.",
    )

    def within(self, ceiling: "Keep") -> "Keep":
        """Lowered to whatever the host's policy states."""
        lowered = {
            "disks": min(self.disks, ceiling.disks, key=get_args(When).index),
            "expiry": min(self.expiry, ceiling.expiry),
            "total": min(self.total, ceiling.total),
        }
        return self.model_copy(update={name: lowered[name] for name in ceiling.model_fields_set})
