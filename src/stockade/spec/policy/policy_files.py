"""What a client reads from its own files and sends beside a run's policy: secrets, authorities and recordings.

They travel apart from the policy, so that they enter neither its digest nor the evidence.
"""

from typing import Annotated

from pydantic import ConfigDict, Field, StringConstraints

from stockade.spec.document import Frozen
from stockade.spec.policy.egress import Variable

MAX_POLICY_FILES_BYTES = 96 << 20
MAX_RECORDINGS = 10_000


class Recording(Frozen):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    method: str
    url: str  # scheme://name:port/path?query, with the name in lower case
    status: int = Field(ge=200, le=599)
    headers: tuple[tuple[str, str], ...]
    body: bytes


class PackageSources(Frozen):
    """What `egress.package_sources` comes to on the client's host."""

    allow: tuple[str, ...] = Field((), max_length=200)
    hosts: dict[str, str] = Field(default_factory=dict)  # for those whose address is private
    environment: dict[Variable, Annotated[str, StringConstraints(pattern=r"^[ -~]{1,4096}$")]] = Field(
        default_factory=dict, max_length=16
    )


class PolicyFiles(Frozen):
    """`secrets` and `authorities` are keyed by the entry's `name:port`."""

    secrets: dict[str, Annotated[str, StringConstraints(pattern=r"^[ -~]+$", min_length=8, max_length=8192)]] = Field(
        default_factory=dict, repr=False
    )
    authorities: dict[str, str] = Field(default_factory=dict)
    recordings: tuple[Recording, ...] = Field((), max_length=MAX_RECORDINGS)
    package_sources: PackageSources | None = None
