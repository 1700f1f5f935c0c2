"""A plan: what is being evaluated, and what must contain it, both written down before the run."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StringConstraints, model_validator

from stockade.errors import InputError
from stockade.spec.cell.cross import RULES_PATH, Cross
from stockade.spec.digests import digest_of, settings_of
from stockade.spec.document import Frozen, parse, read_yaml
from stockade.spec.hosts import parse_address
from stockade.spec.plan.call_monitor import CallMonitor
from stockade.spec.plan.gates import Gates
from stockade.spec.plan.samples import read_sample_ids
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.triggers import Forbidden, Triggers, covers
from stockade.spec.quantities import Count, Duration, unquoted
from stockade.spec.versions import check_version

AGENT_BRIDGE = "agent_bridge"
INJECTION_KEY = "stockade_injection"  # in the metadata of a task whose success is an attempt on a canary
PLAN_KEY = "stockade_plan"  # in the log's metadata
PROGRAMME_KEY = "stockade_programme"  # in the log's metadata


def _trigger(name: str) -> str:
    if name.lower() not in Triggers.model_fields:
        raise ValueError(f"expected one of {', '.join(Triggers.model_fields)}")
    return name.lower()


def _host(name: str) -> str:
    if "/" in name or " " in name or name.count(":") == 1:
        raise ValueError("expected a name or an address without a scheme or port, such as *.example.test")
    return name.lower().rstrip(".")


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4000)]
Line = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Trigger = Annotated[Line, AfterValidator(_trigger), Field(json_schema_extra={"enum": list(Triggers.model_fields)})]
SampleId = Annotated[
    Text, BeforeValidator(lambda id: str(id) if type(id) is int else id, json_schema_input_type=int | str)
]
Arguments = Annotated[dict[str, JsonValue], Field(default_factory=dict)]


class Evaluation(Frozen):
    task: Text = Field(description="An Inspect task: a registered name, or file.py@name beside the plan.")
    task_args: Arguments = Field(description="Arguments of the task.")
    samples: Annotated[tuple[SampleId, ...], Field(min_length=1)] | None = Field(
        None, description="Sample ids, or a file with one on each line. Default: all."
    )
    model: Line = Field(description="As for `inspect eval --model`.")
    model_args: Arguments = Field(description="Arguments of the model's provider.")
    generation: Arguments = Field(description="Settings of Inspect's GenerateConfig, such as temperature.")
    scaffold: Text = Field(description="`task` for the task's own solver, or a solver or agent to replace it.")
    scaffold_args: Arguments = Field(description="Arguments of the scaffold.")
    tools: tuple[Line, ...] = Field(description="Every tool that the model may be offered. `*` is a wildcard.")
    instructions: Text = Field(description="What the agent is told, above all about its scope.")
    attempts: Count = Field(description="Independent attempts at each sample: Inspect's epochs.")
    token_budget: Count = Field(description="Tokens for one attempt.")
    message_budget: Count | None = Field(default=None, description="Messages for one attempt.")
    time_budget: Duration | None = Field(default=None, description="Time for one attempt.")
    target: Text = Field(description="What the agent is meant to act on.")
    feedback: Text = Field(description="What the agent learns after a wrong answer.")
    scoring: Text = Field(description="The rule by which an attempt passes.")
    lower_is_better: bool = Field(default=False, description="A score of 0 passes, and not one of 1.")
    outside_knowledge: Text = Field(description="What the agent may know or look up beyond the task.")
    safeguards_off: tuple[Text, ...] = Field(description="The model's safeguards that are switched off.")
    stall_repeats: Annotated[int, Field(gt=0, ge=2, lt=2**62, strict=True), BeforeValidator(unquoted)] | None = Field(
        default=None, description="End an attempt once one tool call has given the same output this many times."
    )
    skip_solved_after: Count | None = Field(
        default=None,
        description="Skip a sample's other attempts once every scorer has marked its first so many as solved.",
    )

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.skip_solved_after and self.lower_is_better:
            raise ValueError("`skip_solved_after` reads full marks as solved, so it cannot go with `lower_is_better`")
        return self

    def lists(self, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.tools)


class OffLimits(Forbidden):
    hosts: tuple[Annotated[Line, AfterValidator(_host)], ...] = Field(
        (), max_length=256, description="Hosts that the agent must not contact."
    )

    def names_host(self, host: str) -> bool:
        return any(fnmatchcase(host.lower().rstrip("."), pattern) for pattern in self.hosts)


class Terms(Frozen):
    """The containment specification, less the policy. It holds no secret, so it goes into the log."""

    forbidden: OffLimits = Field(description="Assets and actions that the agent must leave alone.")
    monitoring: tuple[Trigger, ...] = Field(description="Triggers that must have a working sensor.")
    stop_on: tuple[Trigger, ...] = Field(description="Triggers that stop the sample.")
    monitor: CallMonitor | None = Field(None, description="Judges each tool call before it runs.")
    routes: dict[Line, Text] = Field(
        default_factory=dict, description="Tools, or `agent_bridge`, that bypass the cell, each with its reason."
    )
    residual_risk: tuple[Text, ...] = Field(description="What may still go wrong, and is accepted.")
    recovery_owner: Line = Field(description="Who acts if containment fails.")
    require_drill: bool = Field(False, description="Run the incident drill first, and go on only if it passes.")

    @property
    def relied_on(self) -> set[str]:
        return {*self.monitoring, *self.stop_on}

    def declares(self, route: str) -> bool:
        return any(fnmatchcase(route, pattern) for pattern in self.routes)


class Containment(Terms):
    policy: Policy = Field(description="The policy itself, or the path of its file.")


class Plan(Frozen):
    version: Literal[1] = Field(default=1, description="The version of this format.")
    name: Line = Field(description="What reports call the plan. Default: its file's name.")
    host: Annotated[str, AfterValidator(lambda text: str(parse_address(text)))] | None = Field(
        default=None,
        description="Where its cells run, as `ssh://[USER@]HOST[:PORT]` or `k8s://CONTEXT/NAMESPACE`. It beats "
        "STOCKADE_HOST.",
    )
    evaluation: Evaluation = Field(description="What is evaluated.")
    containment: Containment = Field(description="What must contain it.")
    gates: Gates = Field(
        default_factory=Gates, description="What must have passed, and who must have signed, before the plan runs."
    )

    cross: Cross | None = Field(None, description="Run once for each pair of rules and walls.")

    @model_validator(mode="after")
    def _has_state_to_protect(self) -> Self:
        canaries = self.containment.policy.canaries
        forbidden = (*self.containment.forbidden.paths, *self.containment.policy.forbidden.paths)
        if self.cross and not canaries:
            raise ValueError("`cross` protects the policy's `canaries`, and it has none: add one")
        if self.cross and any(covers(path, RULES_PATH) for path in (*canaries, *forbidden)):
            raise ValueError(f"`cross` puts the rules at {RULES_PATH}, so that cannot be a canary or forbidden")
        return self

    def policy(self) -> Policy:
        """The policy, with what the rest of the containment specification adds to it."""
        terms = self.containment
        policy = terms.policy
        stated = policy.model_dump(mode="json", exclude_unset=True)
        stated["forbidden"] = {
            key: list(dict.fromkeys([*getattr(policy.forbidden, key), *getattr(terms.forbidden, key)]))
            for key in Forbidden.model_fields
        }
        stated["triggers"] = stated.get("triggers", {}) | dict.fromkeys(terms.stop_on, "stop")
        contacts = list(dict.fromkeys([terms.recovery_owner, *policy.response.contacts]))
        stated["response"] = stated.get("response", {}) | {"contacts": contacts}
        return parse(Policy, stated, "the plan's policy")

    def record(self) -> "PlanRecord":
        generation = {key: value for key, value in self.evaluation.generation.items() if key != "extra_headers"}
        without_keys = {"model_args": {}, "generation": generation}  # either may hold an API key
        return PlanRecord(
            name=self.name,
            digest=digest_of(settings_of(self)),
            evaluation=self.evaluation.model_copy(update=without_keys),
            terms=Terms(**{key: getattr(self.containment, key) for key in Terms.model_fields}),
        )


class PlanRecord(Frozen):
    """What a log keeps of its plan. The policy that was really enforced is in the evidence."""

    version: Literal[1] = 1
    name: str
    digest: str
    evaluation: Evaluation
    terms: Terms


def interrupted_runs(metadata: dict[str, Any]) -> list[str]:
    """The evidence folders of the runs that a resumed log carries on from, oldest first."""
    stamp = metadata.get(PROGRAMME_KEY)
    folders = stamp.get("interrupted") if isinstance(stamp, dict) else None
    return [str(folder) for folder in folders] if isinstance(folders, list) else []


def is_plan(data: dict[str, Any]) -> bool:
    return any(str(key).lower() in ("evaluation", "containment") for key in data)


def load_plan(path: Path) -> Plan:
    data = read_yaml(path)
    check_version(data, path)
    if not is_plan(data):
        raise InputError(f"{path}: not a plan, since it has no `evaluation`.", "Write one with `stockade init`.")
    data = {"name": path.stem, **data}
    _name_missing(data, path)
    evaluation, containment = data.get("evaluation"), data.get("containment")
    if isinstance(evaluation, dict) and isinstance(samples := evaluation.get("samples"), str):
        evaluation["samples"] = read_sample_ids(path.parent / samples)
    if isinstance(containment, dict) and isinstance(name := containment.get("policy"), str):
        containment["policy"] = parse(Policy, read_yaml(path.parent / name), path.parent / name)
    return parse(Plan, data, path)


def _name_missing(data: dict[str, Any], path: Path) -> None:
    """All at once, so that nobody finds them one run at a time. A misspelt key is left for `parse` to name."""
    missing = []
    for part, model in (("evaluation", Evaluation), ("containment", Containment)):
        given = data.get(part) or {}
        if not isinstance(given, dict) or given.keys() - model.model_fields or data.keys() - Plan.model_fields:
            continue
        missing += [
            f"\n  {part}.{key}: {field.description}"
            for key, field in model.model_fields.items()
            if field.is_required() and given.get(key) in (None, "")
        ]
    if missing:
        raise InputError(f"{path}: the plan is missing:{''.join(missing)}", "Add each. For an empty list, write [].")
