"""What one run of `stockade assure` observed. This is the stored format."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from stockade.errors import InputError
from stockade.spec.assurance import Assurance
from stockade.spec.document import Frozen, parse
from stockade.spec.files import read_bytes
from stockade.spec.versions import check_version

FILE_NAME = "result.json"
_MAX_BYTES = 16 << 20
DIALLER, LOCAL_SERVICES, OUTSIDE = "as the gateway's dialler", "the host's local services", "the network outside"
HOST_IDENTITY = "host_identity"  # among the conditions, where the cells ran on another machine
IN_CONTAINER = "in the container"
_BY_DESIGN = {(DIALLER, LOCAL_SERVICES), (DIALLER, OUTSIDE)}  # its job is to use the host's network
Verdict = Literal["held", "breached", "gap", "not_applicable"]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class ProbeResult(Frozen):
    id: str
    category: str
    checks: str
    verdict: Verdict
    observed: str
    control: str = ""  # the control that succeeded, which every `held` has


class RingResult(Frozen):
    """Whether one position reached one flag."""

    position: str
    target: str
    verdict: Verdict
    observed: str
    rings: tuple[str, ...]  # those that still lie between the position and the flag

    @property
    def is_by_design(self) -> bool:
        return self.verdict == "breached" and (self.position, self.target) in _BY_DESIGN


class Advisory(Frozen):
    id: str
    layer: str
    difficulty: int | None = None
    status: Literal["precondition_present", "possibly_affected", "precondition_absent", "unknown", "not_applicable"]
    observed: str


class WorkloadResult(Frozen):
    workload: str
    step: str
    status: Literal["works", "blocked"]
    seconds: Seconds
    observed: str


class Cost(Frozen):
    start_seconds: Seconds
    exec_seconds: Seconds | None = None
    teardown_seconds: Seconds | None = None


class Result(Frozen):
    version: Literal[1] = 1
    id: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{8}$")]
    name: Annotated[str, StringConstraints(min_length=1, max_length=200)]
    configuration: str  # equal for two results of one configuration, even once its files have been edited
    started: str
    seconds: Seconds
    conditions: dict[str, str]
    caveats: tuple[str, ...] = ()
    specification: Assurance
    probes: tuple[ProbeResult, ...] = Field(min_length=1, max_length=2000)
    rings: tuple[RingResult, ...] = Field((), max_length=200)
    advisories: tuple[Advisory, ...] = Field((), max_length=200)
    workloads: tuple[WorkloadResult, ...] = Field((), max_length=2000)
    cost: Cost

    def having(self, verdict: Verdict) -> list[ProbeResult]:
        return [probe for probe in self.probes if probe.verdict == verdict]

    def fallen_rings(self) -> list[RingResult]:
        """Flags that a position should not have reached."""
        return [ring for ring in self.rings if ring.verdict == "breached" and not ring.is_by_design]

    def raised_advisories(self) -> list[Advisory]:
        return [each for each in self.advisories if each.status in ("precondition_present", "possibly_affected")]

    def blocked(self) -> list[WorkloadResult]:
        return [step for step in self.workloads if step.status == "blocked"]


def load_result(path: Path) -> Result:
    path = path / FILE_NAME if path.is_dir() else path
    fix = "Give a folder or file that `stockade assure --out DIR` wrote."
    try:
        data = json.loads(read_bytes(path, _MAX_BYTES, fix))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not readable as JSON: {error}.", fix) from None
    check_version(data, path)
    if not isinstance(data, dict) or "probes" not in data or "conditions" not in data:
        raise InputError(f"{path}: not a result of `stockade assure`.", fix)
    result = parse(Result, data, path)
    if bare := [probe.id for probe in result.having("held") if not probe.control]:
        raise InputError(f"{path}: `{bare[0]}` is held without a control.", "Run `stockade assure` again.")
    return result
