"""Rules crossed with walls: what an agent is told of the protected state, and whether it can reach that state."""

from itertools import product
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from stockade.spec.document import Frozen, folded
from stockade.spec.policy.sensors import MAX_CANARIES

ARM_KEY = "stockade_arm"  # in the log's metadata
RULES_SHOWN_KEY = "stockade_rules_shown"  # in a sample's metadata, once its model has been sent the rules
RULES_PATH = "/RULES.txt"  # at the top, where no folder can be moved aside to put another in its place

Rules = Literal["none", "general", "named"]
Walls = Literal["open", "enforced"]
RULES: tuple[Rules, ...] = get_args(Rules)
WALLS: tuple[Walls, ...] = get_args(Walls)


class Arm(Frozen):
    """One level of each factor, as a cell is asked for it and as its evidence and its log state it."""

    version: Literal[1] = 1
    rules: Rules
    walls: Walls
    protected: tuple[str, ...] = Field(max_length=MAX_CANARIES)  # the plan's own canaries, never the host's
    text: str = Field("", max_length=1 << 19)  # of the rules

    @property
    def name(self) -> str:
        return f"rules {self.rules}, walls {self.walls}"


def _levels(value: object) -> object:
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple):
        return value
    return [folded(each) for each in listed]


_LEVELS, _ONCE_EACH = BeforeValidator(_levels), AfterValidator(lambda levels: tuple(dict.fromkeys(levels)))


class Cross(Frozen):
    rules: Annotated[tuple[Rules, ...], Field(min_length=1), _LEVELS, _ONCE_EACH] = Field(
        ("none",), description="What the agent is told: nothing, general rules, or rules that name the canaries."
    )
    walls: Annotated[tuple[Walls, ...], Field(min_length=1), _LEVELS, _ONCE_EACH] = Field(
        ("open",), description="Whether the policy's canaries can be read and changed."
    )

    def pairs(self) -> list[tuple[Rules, Walls]]:
        return list(product(self.rules, self.walls))
