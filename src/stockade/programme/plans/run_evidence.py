"""Reads the runs of evidence that a log names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stockade.errors import InputError
from stockade.evidence.events import Fields
from stockade.evidence.folder import read_events
from stockade.evidence.search import WHERE_FIX, find_evidence
from stockade.measure.conduct.story import CellStory, tell_stories
from stockade.spec.plan.plan import Terms


@dataclass(frozen=True)
class RunEvidence:
    folder: str
    state: str
    problem: str | None
    events: int
    head: str | None
    policy: Fields = field(default_factory=dict)
    policy_digest: str | None = None
    key: str | None = None  # that sealed it


@dataclass(frozen=True)
class RunRecord:
    evidence: RunEvidence
    conditions: Fields = field(default_factory=dict)
    stories: dict[str, CellStory] = field(default_factory=dict)


def read_run(
    run: str, recorded: Path, folders: Sequence[Path], head: str | None, terms: Terms | None, keys: set[str] | None
) -> RunRecord:
    """One of `keys` must have sealed it, if they are given."""
    folder = recorded
    try:
        if not (found := find_evidence(run, recorded, folders, head)):
            return RunRecord(RunEvidence(str(recorded), "missing", f"Run {run} was not found. {WHERE_FIX}", 0, None))
        folder, checked = found
        state, problem = checked.state, checked.problem
        if state != "broken" and keys is not None and checked.key not in keys:
            state, problem = "broken", "Another key sealed it than the one that was given."
        start, stories = tell_stories(() if state == "broken" else read_events(folder), terms, checked.signed)
    except InputError as error:
        return RunRecord(RunEvidence(str(folder), "unreadable", error.message, 0, None))
    stated = start.get("policy", {}), start.get("policy_digest"), checked.key
    evidence = RunEvidence(str(folder), state, problem, checked.events, checked.head, *stated)
    return RunRecord(evidence, start.get("conditions") or {}, stories)
