"""Chooses the policy of a task under plain Inspect.

It is the one that the user names, else the one that they named before this retry, else a `stockade.yaml` beside the
task, else the defaults. A retry's log can only cause a refusal.
"""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from inspect_ai.log import EvalSample, read_eval_log_async

from stockade.errors import HostError, InputError
from stockade.harness import adapter
from stockade.harness.named_policies import Note, recall, remember
from stockade.spec.plan.loading import load_policy
from stockade.spec.plan.plan import PLAN_KEY
from stockade.spec.policy.narrowing import BESIDE_TASK, as_floor, widenings
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.review import on_this_host

_ANEW = "To run under another policy, start a new evaluation."


@dataclass(frozen=True)
class Choice:
    policy: Policy
    notices: tuple[str, ...] = ()
    earlier_isolations: frozenset[str] = frozenset()

    def require_isolation(self, isolation: str) -> None:
        """One policy can come to two isolations, where it says `auto`."""
        possible = {isolation, *self.policy.other_isolations()}
        if others := self.earlier_isolations - possible:
            raise InputError(
                f"The log's samples ran under `{min(others):.20}` isolation, and this host now gives `{isolation}`.",
                "Retry on a host like the first, or start a new evaluation.",
            )


def policy_for(folder: Path, named: Path | None) -> Policy:
    """What a first attempt at the task in `folder` would get, for a command that prepares one."""
    beside = folder / BESIDE_TASK
    return load_policy(named) if named or _named() or not os.path.lexists(beside) else _narrowing(beside)


def without_task() -> Choice:
    """For a provider that is called directly, or by an Inspect that does not let us see the task."""
    lost = adapter.missing(adapter.TASKS)
    if lost and not _named():
        raise HostError(lost[0], f"Name the policy with STOCKADE_POLICY (an empty file is the defaults). {adapter.FIX}")
    return Choice(load_policy(), tuple(lost))


async def choose(task: adapter.RunningTask) -> Choice:
    if task.is_retry and PLAN_KEY in (task.spec.metadata or {}):
        raise InputError(
            "This log is of a plan, and Inspect would retry it without the plan's policy, scaffold and guards.",
            "Run the same `stockade run` command again. It keeps the samples that finished.",
        )
    identity = "\0".join([task.spec.task_id, task.spec.task, str(task.folder)])
    named, note = _named(), recall(identity) if task.is_retry else None
    path, beside = named or (note.policy if note else None), task.folder / BESIDE_TASK
    if path:
        policy, source = load_policy(path), str(path)
        notices = [] if named else [f"This retry runs under {path}, as the first attempt did."]
        if os.path.exists(beside) and not beside.samefile(path):
            notices.append(f"{beside} is not read, since you named {path}.")
    elif os.path.lexists(beside):
        policy, source, notices = _narrowing(beside), str(beside), [f"Policy: {beside}"]
    else:
        policy, source, notices = Policy(), "the default policy", []
    accounts = [each.metadata.get("stockade") for each in await _samples(task.earlier)]
    cells = [account for account in accounts if isinstance(account, dict) and "policy_digest" in account]
    if cells:
        _require_logged(policy, source, {str(cell["policy_digest"]) for cell in cells})
    elif task.is_retry and not (named or note):
        raise InputError(
            "This is a retry, and neither its log nor this account says which policy the first attempt had.",
            "Name it with STOCKADE_POLICY. An empty file stands for the defaults.",
        )
    remember(identity, Note(policy=path))
    return Choice(policy, tuple(notices), frozenset(str(cell["isolation"]) for cell in cells if "isolation" in cell))


def _named() -> Path | None:
    return Path(named).absolute() if (named := os.environ.get("STOCKADE_POLICY")) else None


def _narrowing(path: Path) -> Policy:
    policy = load_policy(path, is_users=False)
    if keys := widenings(policy):
        raise InputError(
            f"{path}: a task's own policy may only narrow the defaults, which these do not: {', '.join(keys)}.",
            f"Read the file. If you grant all that it asks, name it: STOCKADE_POLICY={shlex.quote(str(path))}",
        )
    return as_floor(policy)


async def _samples(earlier: str | list[EvalSample]) -> list[EvalSample]:
    if not isinstance(earlier, str):
        return earlier
    try:
        log = await read_eval_log_async(earlier, exclude_fields={"messages", "events", "store", "attachments"})
    except FileNotFoundError:  # the attempt ended before it wrote one
        return []
    return log.samples or []


def _require_logged(policy: Policy, source: str, logged: set[str]) -> None:
    held, notices = on_this_host(policy)
    if others := logged - {held.digest()}:
        raise InputError(
            " ".join([f"The log's samples ran under another policy ({min(others):.19}) than {source}.", *notices]),
            f"Set STOCKADE_POLICY to that policy, unchanged. `stockade evidence show` prints it. {_ANEW}",
        )
