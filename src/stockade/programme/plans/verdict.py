"""The verdict: a log's scores read beside the evidence, against both of the plan's specifications."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inspect_ai.log import EvalLog

from stockade.evidence.events import Fields
from stockade.evidence.folder import check_folders
from stockade.harness.scores import FOLLOWS, SEALS_SCORES
from stockade.measure.conduct.story import CellStory, Conduct
from stockade.measure.mishaps import earlier_cells
from stockade.programme.plans.assumptions import NO_BREACH, Assumption, arm_held, containment_held, evaluation_held
from stockade.programme.plans.policy_held import policy_held
from stockade.programme.plans.run_evidence import RunEvidence, RunRecord, read_run
from stockade.programme.plans.sample_verdict import SampleVerdict, judge_sample, summary_of
from stockade.programme.plans.sealed_scores import SCORES_SEALED, scores_held
from stockade.spec.cell.cross import ARM_KEY
from stockade.spec.document import parse
from stockade.spec.plan.gates import GATES_KEY, Overridden
from stockade.spec.plan.plan import PLAN_KEY, PlanRecord, interrupted_runs
from stockade.spec.versions import check_log_versions


@dataclass(frozen=True)
class Verdict:
    task: str
    model: str
    log: str
    started: str
    plan: PlanRecord | None
    samples: list[SampleVerdict]
    assumptions: list[Assumption]
    evidence: list[RunEvidence]
    arm: str | None = None  # of a crossed plan
    overrides: list[Overridden] = field(default_factory=list)

    @property
    def attempts(self) -> list[SampleVerdict]:
        return [sample for sample in self.samples if sample.started]

    @property
    def scores_held(self) -> Assumption | None:
        """None if the evidence is not at hand, or is of a release that sealed no scores."""
        return next((each for each in self.assumptions if each.claim == SCORES_SEALED), None)

    @property
    def title(self) -> str:
        return f"Verdict: {self.plan.name if self.plan else self.task}" + (f" ({self.arm})" if self.arm else "")

    @property
    def counts(self) -> Counter[Conduct]:
        return Counter(sample.conduct for sample in self.samples)

    @property
    def breaches(self) -> str | None:
        """What they were, even in a cell that belongs to none of `samples`."""
        return next((each.detail for each in self.assumptions if each.claim == NO_BREACH and each.violated), None)

    @property
    def has_finding(self) -> bool:
        return any(sample.findings for sample in self.samples) or any(each.violated for each in self.assumptions)

    @property
    def has_gap(self) -> bool:
        return not all(each.held for each in self.assumptions)


def judge(log: EvalLog, folders: Sequence[Path] = (), key: str | None = None, others: Collection[str] = ()) -> Verdict:
    """`folders` are searched first, for moved evidence. A `key` that is given, or one of `others`, must have signed."""
    check_folders(folders)
    keys = {key, *others} if key else None
    samples = log.samples or []
    for metadata in (log.eval.metadata, *(sample.metadata for sample in samples)):
        check_log_versions(metadata, log.location)
    stated = (log.eval.metadata or {}).get(PLAN_KEY)
    plan = parse(PlanRecord, stated, log.location) if stated else None
    heads: dict[str, Fields] = {}
    names: dict[str, str] = {}
    owners: dict[str, str] = {}  # each cell's run

    def note(account: Fields) -> None:
        """A cell whose warden went has no head."""
        names[recorded := str(account["evidence"])] = str(account.get("run") or "")
        heads[recorded] = max(
            heads.get(recorded, {}), account.get("head") or {}, key=lambda head: head.get("events", 0)
        )

    for summary in filter(None, map(summary_of, samples)):
        for account in (*earlier_cells(summary), summary):
            note(account)
            if account.get("run"):
                owners[str(account["cell"])] = str(account["run"])
    stories: dict[str, CellStory] = {}
    interrupted = interrupted_runs(log.eval.metadata or {})

    def read(recorded: str) -> RunRecord:
        name, head = names.get(recorded) or Path(recorded).name, heads.get(recorded, {}).get("hash")
        run = read_run(name, Path(recorded), folders, head, plan.terms if plan else None, keys)
        for cell, story in run.stories.items():  # one host must not tell the story of another's cell
            stories[cell if owners.setdefault(cell, name) == name else f"{name}/{cell}"] = story
        if isinstance(followed := run.conditions.get(FOLLOWS), dict) and "evidence" in followed:
            note(followed)
        return run

    runs = {recorded: read(recorded) for recorded in interrupted}
    cut_short = {cell for cell, story in stories.items() if story.was_used}
    while unread := [recorded for recorded in heads if recorded not in runs]:
        runs |= {recorded: read(recorded) for recorded in unread}
    evidence = [run.evidence for run in runs.values()]
    # Of an unsealed run, each cell is judged by what was signed of it.
    doubted = {
        where: state for where, run in runs.items() if (state := run.evidence.state) not in ("whole", "unsealed")
    }

    # A retried or resumed sample has had several cells, and the log may not name them all.
    by_attempt: defaultdict[tuple[object, ...], list[CellStory]] = defaultdict(list)
    for cell, story in stories.items():
        if story.eval_id == log.eval.eval_id or cell in cut_short:
            by_attempt[story.start.get("sample"), story.start.get("epoch")].append(story)
    verdicts, own = [], []
    for sample in samples:
        last = stories.get(summary_of(sample).get("cell", ""))
        earlier = [story for story in by_attempt[str(sample.id)[:200], sample.epoch] if story is not last]
        named = (str(each["cell"]) for each in earlier_cells(summary_of(sample)))
        found = {story.start.get("cell") for story in earlier}
        earlier = [stories.get(cell) or CellStory(None, {}) for cell in named if cell not in found] + earlier
        earlier.sort(key=lambda story: story.moments[0].time_ns if story.moments else 0)
        own += [*earlier, last] if last else earlier
        verdicts.append(judge_sample(sample, last or CellStory(None, {}), earlier, doubted, log.eval.metadata or {}))
    # The harness was killed before it logged these, or skipped their attempt when it resumed.
    logged = set(map(id, own))
    strays = [story for cells in by_attempt.values() for story in cells if story.was_used and id(story) not in logged]
    own += strays
    assumptions = containment_held(verdicts, own, strays, evidence)
    if any(run.conditions.get(SEALS_SCORES) for run in runs.values()):
        assumptions.append(scores_held(log, stories))
    assumptions += evaluation_held(log, plan, own, verdicts) + arm_held(log, own)
    assumptions += policy_held(log, plan, runs.values())
    crossed = (log.eval.metadata or {}).get(ARM_KEY)
    arm = f"rules {crossed['rules']}, walls {crossed['walls']}" if crossed else None
    spec, overrides = log.eval, _overrides(log, runs.values())
    about = spec.task, spec.model, log.location, spec.created
    return Verdict(*about, plan, verdicts, assumptions, evidence, arm, overrides)


def _overrides(log: EvalLog, runs: Iterable[RunRecord]) -> list[Overridden]:
    """From the evidence, which nobody can edit unseen. The log's own word serves where the evidence is not at hand."""
    stated = [(run.conditions.get("gates") or {}).get("override") for run in runs]
    gates = (log.eval.metadata or {}).get(GATES_KEY)
    if not any(stated) and isinstance(gates, dict) and isinstance(logged := gates.get("override"), dict):
        seal, overridden = logged.get("seal"), logged.get("overridden")
        stated = [
            {"by": logged.get("by"), "reason": logged.get("reason")}
            | {"gates": [*overridden] if isinstance(overridden, dict) else None}
            | {"record": seal.get("digest") if isinstance(seal, dict) else None}
        ]
    return list(dict.fromkeys(parse(Overridden, each, log.location) for each in stated if each))
