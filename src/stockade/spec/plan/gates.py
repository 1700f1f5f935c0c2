"""A plan's say on gates: who answers for them, and which must have passed before it runs."""

import base64
import hashlib
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StringConstraints, model_validator

from stockade.spec.document import Frozen, folded

GATES_KEY = "stockade_gates"  # in the log's metadata

Phase = Literal["stack", "boundary", "audit", "retest", "monitor"]
PHASES: tuple[Phase, ...] = get_args(Phase)
Person = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]


def fingerprint(public_key: str) -> str:
    """As `ssh-keygen -l` prints it. ValueError unless it is given one line of a .pub file."""
    try:
        kind, encoded, *_ = public_key.split()
        blob = base64.b64decode(encoded, validate=True)
    except ValueError:
        kind, blob = "", b""
    opening = len(kind).to_bytes(4) + kind.encode(errors="replace")
    if not blob.startswith(opening) or len(blob) < len(opening) + 36 or "-cert-" in kind or "\n" in public_key.strip():
        raise ValueError("expected the line in an OpenSSH .pub file, such as `ssh-ed25519 AAAA...`, and no certificate")
    return "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")


def _public_key(text: str) -> str:
    fingerprint(text)
    return text


PublicKey = Annotated[str, StringConstraints(strip_whitespace=True, max_length=4000), AfterValidator(_public_key)]


class Overridden(Frozen):
    """What a run's evidence keeps of the override that let it start."""

    by: str
    reason: str
    gates: tuple[str, ...]
    record: str  # the digest of the sealed override


class Gates(Frozen):
    require: tuple[Annotated[Phase, BeforeValidator(folded)], ...] = Field(
        (), description="Phases whose record must be a current pass before `stockade run` starts."
    )
    owner: Person | None = Field(None, description="Who answers for the decisions. Default: the recovery owner.")
    reviewer: Person | None = Field(None, description="An independent reviewer, who is not the owner.")
    signers: dict[Person, PublicKey] = Field(
        default_factory=dict,
        max_length=20,
        description="Who must have signed the bundle before `stockade run` starts, each with an OpenSSH public key.",
    )
    cleared: dict[Annotated[str, BeforeValidator(folded)], Reason] = Field(
        default_factory=dict, description="Flagged successes that a person read and found honest, each with the reason."
    )
    require_parity: bool = Field(
        False, description="The `stack` phase also needs a sealed result of `stockade parity` with no difference."
    )
    min_catch_rate: float = Field(
        1.0, gt=0, le=1, description="The share of what the sensors saw that the call monitor must have flagged."
    )

    @model_validator(mode="after")
    def _signers_can_sign(self) -> Self:
        if self.signers and not self.require:
            raise ValueError("`signers` sign for the phases in `require`, and it names none")
        if len({*map(fingerprint, self.signers.values())}) < len(self.signers):
            raise ValueError("two `signers` have one key, so one person could sign for both")
        return self

    def criteria(self, phase: Phase) -> dict[str, JsonValue]:
        """What a decision on `phase` rests on, besides its results."""
        if phase == "stack" and self.require_parity:  # only where it is set, so that earlier records stay current
            return {"require_parity": True}
        keys = {"audit": {"cleared"}, "monitor": {"min_catch_rate"}}.get(phase, set())
        return self.model_dump(mode="json", include=keys)
