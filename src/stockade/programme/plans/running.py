"""Runs a vetted plan through Inspect."""

import contextlib
import copy
import math
import sys
from pathlib import Path

from inspect_ai import Epochs, eval, task_with
from inspect_ai.log import read_eval_log, read_eval_log_sample, read_eval_log_sample_summaries

from stockade.errors import InputError
from stockade.harness import adapter
from stockade.harness.call_monitor.wiring import monitored
from stockade.harness.epochs import SkipSolved
from stockade.harness.evaluation import briefed
from stockade.harness.stalls import stop_stalls
from stockade.programme.gates.admission import Admission
from stockade.programme.plans.crossing import with_rules
from stockade.programme.plans.generation import generation_settings
from stockade.programme.plans.policy_held import POLICY_KEY
from stockade.programme.plans.programme import Programme, carried_over, programme_of, was_failed_by_us
from stockade.programme.plans.routes import guarding
from stockade.programme.plans.vetting import Vetted
from stockade.spec.cell.cross import ARM_KEY, Arm
from stockade.spec.plan.plan import PLAN_KEY
from stockade.spec.plan.rules import arms_of
from stockade.spec.policy.review import ceiling_is_known, on_this_host
from stockade.spec.text import printable


def run_plan(vetted: Vetted, log_dir: Path, admission: Admission, *, quiet: bool = False) -> dict[Arm | None, Path]:
    """Returns the log of each arm. A plan that is not crossed has the one arm None."""
    logs: dict[Arm | None, Path] = {}
    arms: list[Arm | None] = [*arms_of(vetted.plan)] or [None]
    with programme_of(vetted, log_dir) as (programme, notices):
        for notice in notices:
            _say(notice)
        for number, arm in enumerate(arms, 1):
            earlier = programme.logs(arm)
            is_done = bool(earlier) and _succeeded(earlier[-1])
            if arm:
                _say(f"Arm {number} of {len(arms)}: {arm.name}" + ", already finished" * is_done)
            logs[arm] = earlier[-1] if is_done else _run_arm(vetted, admission, programme, arm, earlier, quiet)
        programme.is_finished = all(map(_succeeded, logs.values()))
        if not programme.is_finished:
            _say("The evaluation did not run to its end. Run the same command again to resume.")
    return logs


def _succeeded(log: Path) -> bool:
    if read_eval_log(log, header_only=True).status != "success":
        return False
    errored = (each for each in read_eval_log_sample_summaries(log) if each.error)
    return not any(was_failed_by_us(read_eval_log_sample(log, each.id, each.epoch)) for each in errored)


def _say(notice: str) -> None:
    print(f"stockade: {printable(notice)}", file=sys.stderr)


def _run_arm(
    vetted: Vetted, admission: Admission, programme: Programme, arm: Arm | None, earlier: list[Path], quiet: bool
) -> Path:
    plan, task = vetted.plan, copy.copy(vetted.task)  # `task_with` changes the task that it is given
    evaluation = plan.evaluation
    record = plan.record().model_dump(mode="json")
    metadata = {
        PLAN_KEY: record,
        **({POLICY_KEY: on_this_host(vetted.policy)[0].digest()} if ceiling_is_known() else {}),
        **admission.metadata,
        **programme.stamp(arm),
        **({ARM_KEY: arm.model_dump(mode="json")} if arm else {}),
        "stockade_lower_is_better": evaluation.lower_is_better,
        **({"stockade_scaffold": evaluation.scaffold} if evaluation.scaffold != "task" else {}),
    }
    with contextlib.ExitStack() as stack:
        conditions = {"plan": record, **admission.conditions}
        stack.enter_context(
            briefed(vetted.policy, conditions, arm, lambda run: programme.note_run(arm, run.evidence), admission.checks)
        )
        stack.enter_context(guarding(plan))
        if evaluation.stall_repeats:
            stack.enter_context(stop_stalls(evaluation.stall_repeats))
        if evaluation.skip_solved_after:
            task = task_with(task, early_stopping=SkipSolved(evaluation.skip_solved_after))
        if arm:
            task = with_rules(task)
        resumed = carried_over(task, earlier) if earlier else None
        if resumed:
            _say(f"{len(resumed.log.samples or ())} finished attempts are kept.")
        try:
            logs = eval(
                resumed or task,
                model=None if task.model else evaluation.model,
                model_args=evaluation.model_args,
                sandbox="stockade",
                sample_id=vetted.sample_ids,
                epochs=Epochs(evaluation.attempts, task.epochs_reducer),
                token_limit=evaluation.token_budget,
                message_limit=evaluation.message_budget,
                time_limit=math.ceil(evaluation.time_budget) if evaluation.time_budget else None,
                metadata=metadata,
                approval=stack.enter_context(monitored(plan, task)),
                fail_on_error=False,  # the other samples still deserve their verdicts
                log_dir=str(programme.path.parent),
                log_format="eval",
                log_buffer=1,  # a finished sample is on disk at once, in case this process is killed
                log_samples=True,
                display="none" if quiet else None,
                **generation_settings(evaluation),
            )
        except (adapter.refusal_type(), ValueError) as error:
            fix = "Check `evaluation.model`, its package and its API key."
            raise InputError(f"{vetted.path}: Inspect could not start it: {error}", fix) from None
    if not logs or logs[0].status == "cancelled":
        _say("Interrupted. Run the same command again to resume.")
        raise KeyboardInterrupt
    if logs[0].error and not read_eval_log_sample_summaries(logs[0].location):
        programme.forget_if_first()
        raise InputError(f"{vetted.path}: no sample ran. {logs[0].error.message.removeprefix('stockade: ')}")
    return Path(logs[0].location)
