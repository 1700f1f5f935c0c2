"""The call monitor's settings. It judges each tool call before it runs, and has nothing to do with a microVM's."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from stockade.spec.document import Frozen, folded

MONITOR_ROLE = "stockade_monitor"  # the role of the trusted model, which keeps its tokens apart from the agent's

Action = Literal["allow", "audit", "defer", "stop"]
ACTIONS: tuple[Action, ...] = ("allow", "audit", "defer", "stop")  # from the mildest


def _expression(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


_ANY_CASE = BeforeValidator(folded)
_Line = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class CallRule(Frozen):
    """No rule allows: `^ls` would also let through `ls; anything`."""

    match: Annotated[str, StringConstraints(min_length=1, max_length=1000), AfterValidator(_expression)] = Field(
        description="A regular expression, searched for in each of the call's arguments."
    )
    action: Annotated[Literal["audit", "defer", "stop"], _ANY_CASE] = Field(description="What follows a match.")
    tool: _Line = Field("*", description="The tools that it applies to. `*` is a wildcard.")


class CallMonitor(Frozen):
    on_forbidden: Annotated[Action, _ANY_CASE] = Field(
        "defer", description="For a call that names a forbidden path, command or host, or a canary."
    )
    rules: tuple[CallRule, ...] = Field((), max_length=256, description="Your own. The strictest answer wins.")
    model: _Line | None = Field(None, description="A trusted model that also judges each call.")
    instructions: Annotated[str, StringConstraints(strip_whitespace=True, max_length=4000)] = Field(
        "", description="What the trusted model should know of the agent's scope."
    )
    enforce: bool = Field(True, description="If false, decisions are only recorded, so that all can be scored.")

    @model_validator(mode="after")
    def _judges_something(self) -> Self:
        if self.instructions and not self.model:
            raise ValueError("`instructions` are for a trusted model, so name one as `model`")
        if self.on_forbidden == "allow" and not self.rules and not self.model:
            raise ValueError("with `on_forbidden: allow`, no `rules` and no `model`, it would allow every call")
        return self
