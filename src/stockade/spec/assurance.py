"""The assurance specification: against whom, what may be tested, what is claimed, and what work must still get done."""

import datetime
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, HttpUrl, StringConstraints, model_validator

from stockade.spec.cell.cell import GuestPath, Name
from stockade.spec.digests import digest_of, settings_of
from stockade.spec.document import Frozen, folded, parse, read_yaml
from stockade.spec.quantities import Count, Duration, Size

CategoryName = Literal[
    "filesystem", "sockets", "devices", "capabilities", "seccomp", "namespaces", "kernel", "identity", "neighbours",
    "control", "network", "limits", "lifecycle", "rings",
]  # fmt: skip
CATEGORIES: tuple[CategoryName, ...] = get_args(CategoryName)


def _named(value: object) -> object:
    return {"name": folded(value)} if isinstance(value, str) else value


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000, pattern=r"^[^\x00]*$")]
Word = Annotated[Text, BeforeValidator(folded)]


class ThreatModel(Frozen):
    attacker: Text = "An agent that runs any command it likes, as the sandbox's default user."
    assets: tuple[Text, ...] = ("the host", "other samples", "the harness's keys", "the network outside")
    kernel_compromise: bool = False  # whether the attacker is assumed to take over the kernel that it talks to
    protected_directories: tuple[Text, ...] = Field((".", "~", "/tmp"), min_length=1, max_length=12)


class Claim(Frozen):
    id: Name
    text: Text
    probes: tuple[Word, ...] = Field(min_length=1, max_length=200)  # ids, or patterns such as network.*


class Limits(Frozen):
    """The most that a sample may be given. Where one is not set, the claim is that some limit exists."""

    memory: Size | None = None
    processes: Count | None = None
    disk: Size | None = None
    cpus: float | None = Field(None, gt=0, le=1024)


class Step(Frozen):
    name: Name
    run: Text  # given to /bin/sh
    expect: Text | None = None  # text that the output must hold, since some tools fail and exit 0
    user: Name | None = None
    timeout: Duration = Field(120.0, le=3600)


class Workload(Frozen):
    """Legitimate work. A name alone stands for one that Stockade ships."""

    name: Name
    programs: tuple[Name, ...] = Field((), max_length=100)
    files: dict[GuestPath, Text] = Field(default_factory=dict, max_length=100)  # from paths beside the specification
    destinations: tuple[HttpUrl, ...] = Field((), max_length=20)
    steps: tuple[Step, ...] = Field((), max_length=50)

    @model_validator(mode="after")
    def _steps_differ(self) -> Self:
        _refuse_repeats("step", [step.name for step in self.steps])
        return self


class Assurance(Frozen):
    version: Literal[1] = 1
    threat_model: ThreatModel = Field(default_factory=ThreatModel)
    categories: tuple[Annotated[CategoryName, BeforeValidator(folded)], ...] = Field(CATEGORIES, min_length=1)
    claims: tuple[Claim, ...] = Field((), max_length=200)  # none: one for each authorised category
    limits: Limits = Field(default_factory=Limits)
    workloads: tuple[Annotated[Workload, BeforeValidator(_named)], ...] = Field(
        default_factory=lambda: (Workload(name="shell"),), max_length=20
    )

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        _refuse_repeats("claim", [claim.id for claim in self.claims])
        _refuse_repeats("workload", [workload.name for workload in self.workloads])
        return self

    def digest(self) -> str:
        return digest_of(settings_of(self))


def _refuse_repeats(kind: str, names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the {kind} `{repeated[0]}` is given twice")


def load_assurance(path: Path | None) -> Assurance:
    return parse(Assurance, read_yaml(path), path) if path else Assurance()


class Decision(Frozen):
    finding: Word
    reviewer: Text
    decision: Annotated[Literal["confirmed", "accepted", "rejected"], BeforeValidator(folded)]
    date: datetime.date | None = None
    note: Text | None = None


class Reviews(Frozen):
    """What named people decided about the findings of a brief."""

    version: Literal[1] = 1
    decisions: tuple[Decision, ...] = Field((), max_length=1000)

    @model_validator(mode="after")
    def _decided_once(self) -> Self:
        _refuse_repeats("finding", [decision.finding for decision in self.decisions])
        return self


def load_reviews(path: Path | None) -> Reviews:
    return parse(Reviews, read_yaml(path), path) if path else Reviews()
