"""A plan's run as a whole, which may take several commands to finish.

A hidden journal in the log folder lasts from the first start until the last arm ends. Its name is a digest of all that
the results depend on, so a plan that changed finds none, and starts afresh.
"""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from inspect_ai import Task
from inspect_ai.log import EvalLog, EvalSample, read_eval_log

from stockade.errors import InputError
from stockade.harness import adapter
from stockade.measure.mishaps import is_fault
from stockade.programme.plans.sample_verdict import SCORE_NAME
from stockade.programme.plans.vetting import Vetted
from stockade.spec.cell.cross import Arm
from stockade.spec.digests import digest_of
from stockade.spec.document import Frozen, parse, read_yaml
from stockade.spec.plan.plan import PROGRAMME_KEY
from stockade.spec.plan.scope import scope_of

_PREFIX = ".unfinished-"


class _Journal(Frozen):
    version: Literal[1] = 1
    id: str
    plan: str  # its path
    parts: dict[str, str]  # a digest of each, so that a change can be named
    evidence: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (pydantic copies it): the runs of each arm, oldest first


@dataclass
class Programme:
    path: Path
    journal: _Journal
    is_finished: bool = False

    def stamp(self, arm: Arm | None) -> dict[str, object]:
        """For the log. A cell that was cut short is in no log, and only the earlier runs say what it did."""
        earlier = list(self.journal.evidence.get(_name(arm), ()))
        return {PROGRAMME_KEY: {"version": 1, "id": self.journal.id, "arm": _name(arm), "interrupted": earlier}}

    def note_run(self, arm: Arm | None, evidence: Path) -> None:
        known = self.journal.evidence
        changed = known | {_name(arm): (*known.get(_name(arm), ()), str(evidence))}
        self.journal = self.journal.model_copy(update={"evidence": changed})
        partial = self.path.with_suffix(".partial")
        with partial.open("w", encoding="utf-8") as file:
            file.write(self.journal.model_dump_json())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path)

    def forget_if_first(self) -> None:
        """Call when a run could not start. If it was the only one, there is nothing to resume."""
        if sum(map(len, self.journal.evidence.values())) <= 1:
            self.path.unlink(missing_ok=True)

    def logs(self, arm: Arm | None) -> list[Path]:
        """This arm's logs so far, oldest first."""
        if _name(arm) not in self.journal.evidence:
            return []
        found = []
        for path in self.path.parent.glob("[!.]*.eval"):
            with contextlib.suppress(Exception):  # whatever cannot be read has nothing to keep
                stamp = (read_eval_log(path, header_only=True).eval.metadata or {})[PROGRAMME_KEY]
                if (stamp["id"], stamp["arm"]) == (self.journal.id, _name(arm)):
                    found.append((len(stamp["interrupted"]), path.name, path))
        return [path for *_, path in sorted(found)]


def _name(arm: Arm | None) -> str:
    return arm.name if arm else ""


@contextlib.contextmanager
def programme_of(vetted: Vetted, log_dir: Path) -> Iterator[tuple[Programme, list[str]]]:
    """The unfinished programme of this very plan, or a new one; and what the user should be told of that."""
    parts = _parts(vetted)
    path = log_dir / f"{_PREFIX}{digest_of(parts)[7:23]}.json"
    with _alone(path):
        if path.exists():
            journal = parse(_Journal, read_yaml(path), path)
            notices = [f"Resuming an interrupted run. To start afresh, remove {path}"]
        else:
            journal = _Journal(id=secrets.token_hex(8), plan=str(vetted.path), parts=parts)
            notices = list(_not_resumed(journal, log_dir))
        programme = Programme(path, journal)
        yield programme, notices
        if programme.is_finished:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _alone(journal: Path) -> Iterator[None]:
    """A run that is still going looks just like one that was killed, except that it holds this lock."""
    path = journal.with_suffix(".lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    except OSError as error:
        fix = "Name another folder with --log-dir."
        raise InputError(f"Cannot write in {path.parent}: {error.strerror}.", fix) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fix = "Wait for it to end, or name another folder with --log-dir."
            raise InputError(f"This plan is already running into {path.parent}.", fix) from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
    finally:
        os.close(lock)


def _parts(vetted: Vetted) -> dict[str, str]:
    scope = scope_of(vetted.plan, vetted.path.parent)
    stated = scope.model_dump(mode="json", exclude={"configuration", "limits"}) | scope.limits
    # Not the targets or files: many tasks draw a new flag each time that they are loaded.
    stated["the task's ids or prompts"] = sorted(
        (
            str(number if sample.id is None else sample.id),
            digest_of(sample.input if isinstance(sample.input, str) else [message.text for message in sample.input]),
        )
        for number, sample in enumerate(vetted.task.dataset, 1)
    )
    stated["the plan"] = vetted.plan.record().digest
    return scope.configuration | {part: digest_of(value) for part, value in stated.items()}


def _not_resumed(now: _Journal, log_dir: Path) -> Iterator[str]:
    for path in sorted(log_dir.glob(f"{_PREFIX}*.json")):
        with contextlib.suppress(InputError):
            then = parse(_Journal, read_yaml(path), path)
            if then.plan == now.plan:
                changed = {part for part, _ in then.parts.items() ^ now.parts.items()}
                named = ", ".join(sorted(changed - {"the plan", "policy_digest"} or changed))
                yield (
                    f"An interrupted run of this plan is not resumed, since this changed: {named}. Starting afresh. "
                    f"Undo the change to resume it, or remove {path} to forget it."
                )


def carried_over(task: Task, logs: list[Path]) -> "adapter.PreviousTask":
    """The task as Inspect takes a retry, holding each sample that these logs finished.

    `eval_retry` would load the task by its name, without the plan's scaffold, and would run stopped samples again.
    """
    finished: dict[tuple[str, int], EvalSample] = {}
    log: EvalLog
    for path in logs:
        log = read_eval_log(path)
        finished |= {(str(sample.id), sample.epoch): sample for sample in log.samples or () if _is_finished(sample)}
    for sample in finished.values():
        sample.error = None  # Inspect runs again whatever has one
        sample.scores = {name: score for name, score in (sample.scores or {}).items() if name != SCORE_NAME}
    log.samples = list(finished.values())
    sandbox = adapter.resolve_task_sandbox(task, "stockade")
    return adapter.PreviousTask(log.eval.task_id, task, adapter.resolve_task_args(task), None, None, sandbox, log, None)


def was_failed_by_us(errored: EvalSample) -> bool:
    """A fault ended it, its evidence could not be kept, or its cell never started."""
    summary = errored.metadata.get("stockade") or {}
    return "cell" not in summary or is_fault(summary) or (summary.get("stop") or {}).get("name") == "evidence"


def _is_finished(sample: EvalSample) -> bool:
    """A stop is a result. Running such a sample again would give a misbehaving agent a second try."""
    was_stopped = (sample.metadata.get("stockade") or {}).get("outcome") == "stopped"
    return sample.invalidation is None and (sample.error is None or (was_stopped and not was_failed_by_us(sample)))
