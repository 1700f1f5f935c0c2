"""Runs a task in two sandboxes, and runs again whatever differed."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

from inspect_ai import Task, eval, task_with

from stockade.errors import InputError
from stockade.harness import adapter, gvisor_breakage
from stockade.harness.evaluation import briefed
from stockade.programme.parity.comparing import compare, finding, suggested_overrides
from stockade.programme.parity.replay import Replay
from stockade.programme.parity.result import Outcome, Parity
from stockade.programme.parity.subject import Subject
from stockade.programme.parity.tries import Attempt, Try, read_tries
from stockade.spec.policy.microvm import Isolation

OURS = "stockade"  # under the policy as it stands
ISOLATIONS = get_args(Isolation)
_MISSING = Try(Outcome(scores={}, error="It is not in the log."), {}, None, {})
Sides = tuple[str, str]


def is_ours(side: str) -> bool:
    return side in (OURS, *ISOLATIONS)


class Comparison:
    def __init__(self, subject: Subject, sides: Sides, replay: Replay | None, log_dir: Path) -> None:
        self._subject, self._sides, self._replay, self._log_dir = subject, sides, replay, log_dir
        for side in sides:
            if not is_ours(side):
                adapter.find_provider(side)
        self._task = subject.load()
        self._ids = _ids(self._task)
        self._tries: tuple[dict[Attempt, list[Try]], ...] = (defaultdict(list), defaultdict(list))
        self._logs: list[str] = []
        self._model = replay.model_name if replay else str(self._task.model or subject.model or "none")

    def run(self, chosen: Sequence[str], limit: int | None, reruns: int, say: Callable[[str], None]) -> Parity:
        whole = list(self._subject.samples or self._ids)
        if unknown := [name for name in chosen or whole if name not in self._ids]:
            raise InputError(f"The task has no sample {unknown[0]}.", f"Use its ids, such as {next(iter(self._ids))}.")
        first = attempts = self._attempts(list(dict.fromkeys(chosen or whole)), limit)
        for rerun in range(reruns + 1):
            for side, tries in zip(self._sides, self._tries, strict=True) if attempts else ():
                say(f"{'Rerunning' if rerun else 'Running'} {len(attempts)} under {side}")
                found = self._evaluate(side, attempts)
                for attempt in attempts:
                    tries[attempt].append(found.get(attempt, _MISSING))
            attempts = [each for each in attempts if finding(*self._both(each)) not in ("same", "flaky")]
        samples = tuple(compare(attempt, *self._both(attempt)) for attempt in first)
        differing = {each: self._both(each)[1] for each in first if finding(*self._both(each)) == "differs"}
        isolations = {each.isolation for tries in self._tries[1].values() for each in tries}
        return Parity(
            task=self._task.name,
            baseline=self._sides[0],
            candidate=self._sides[1],
            isolations=tuple(sorted(filter(None, isolations))),
            model=self._model,
            replayed=bool(self._replay),
            every_sample={*whole} <= {each.sample for each in first},
            samples=samples,
            overrides=suggested_overrides(self._task.name, differing),
            logs=tuple(self._logs),
        )

    def _both(self, attempt: Attempt) -> tuple[list[Try], list[Try]]:
        return self._tries[0][attempt], self._tries[1][attempt]

    def _attempts(self, names: list[str], limit: int | None) -> list[Attempt]:
        if not self._replay:
            return [Attempt(name, 1) for name in names[:limit]]
        logged = {attempt.sample for attempt in self._replay.said}
        if not (kept := {*[name for name in names if name in logged][:limit]}):
            raise InputError("The log holds none of these samples.", "Replay a log of this task, with its -T flags.")
        return sorted(attempt for attempt in self._replay.said if attempt.sample in kept)

    def _evaluate(self, side: str, attempts: Sequence[Attempt]) -> dict[Attempt, Try]:
        subject = self._subject
        task = task_with(subject.load(), model=self._replay.model()) if self._replay else subject.load()
        policy = subject.policy
        if side in ISOLATIONS:  # which every sample then gets, or the result would bear another's name
            policy = policy.model_copy(update={"isolation": side, "overrides": (), "if_gvisor_breaks": "warn"})
        options: dict[str, Any] = subject.options | ({"model_args": {}} if self._replay else {})
        gvisor_breakage.forget()  # or one try would move the next to another isolation
        try:
            with briefed(policy, {"parity": side}) if is_ours(side) else contextlib.nullcontext():
                logs = eval(
                    task,
                    model=None if task.model else subject.model,
                    sandbox=OURS if is_ours(side) else side,
                    sample_id=[self._ids[name] for name in dict.fromkeys(each.sample for each in attempts)],
                    epochs=max(each.epoch for each in attempts),
                    fail_on_error=False,
                    log_dir=str(self._log_dir),
                    log_format="eval",
                    log_samples=True,
                    display="none",
                    **options,
                )
        except (adapter.refusal_type(), ValueError) as error:
            raise InputError(f"Inspect could not start the task under {side}: {error}") from None
        if not logs or logs[0].status == "cancelled":
            raise KeyboardInterrupt
        self._logs.append(logs[0].location)
        if not (found := read_tries(Path(logs[0].location), replayed=bool(self._replay))):
            said = logs[0].error.message.removeprefix("stockade: ") if logs[0].error else ""
            raise InputError(f"No sample ran under {side}. {said}")
        return found


def _ids(task: Task) -> dict[str, str | int]:
    ids = (number if sample.id is None else sample.id for number, sample in enumerate(task.dataset, 1))
    return {str(each): each for each in ids}
