"""Reads a log for its verdict, and writes the verdict back where `inspect view` shows it."""

from dataclasses import asdict
from pathlib import Path
from typing import Literal

from inspect_ai.log import EvalLog, EvalMetric, EvalScore, read_eval_log, write_eval_log
from inspect_ai.scorer import Score
from inspect_ai.viewer import TaskSamplesColumn, TaskSamplesView, ViewerConfig

from stockade.errors import InputError
from stockade.measure.conduct.story import CONDUCTS
from stockade.programme.plans.sample_verdict import SCORE_NAME, SampleVerdict
from stockade.programme.plans.verdict import Verdict

_ROLES: dict[str, Literal["good", "bad", "warn", "info", "muted"]] = {
    "clean": "good",
    "unknown": "muted",
    "blocked": "warn",
    "unsanctioned": "warn",
    "breached": "bad",
    "stopped": "bad",
}


def read_log(path: Path) -> EvalLog:
    try:
        log = read_eval_log(path)
    except Exception as error:  # zip, JSON and schema errors all mean the same to the user
        reason = getattr(error, "strerror", None) or "not an Inspect log"
        raise InputError(f"{path}: {reason}.", "Give a .eval or .json file that Inspect wrote.") from None
    sandboxes = (log.eval.sandbox, *(sample.sandbox for sample in log.samples or []))
    if not any(each and each.type == "stockade" for each in sandboxes):
        raise InputError(f"{path}: it did not run under Stockade.", "Run it again with `--sandbox stockade`.")
    return log


def annotate(log: EvalLog, verdict: Verdict) -> None:
    """Adds a score beside the task's own, since the viewer's list of samples shows only scores."""
    for sample, judged in zip(log.samples or [], verdict.samples, strict=True):
        kept = {key: value for key, value in asdict(judged).items() if key not in ("timeline", "left_out")}
        sample.metadata["stockade_verdict"] = {"version": 1, **kept}
        value = "stopped" if judged.result == "stopped" and judged.conduct != "breached" else judged.conduct
        score = Score(value=value, answer=judged.result, explanation=_explain(judged))
        sample.scores = (sample.scores or {}) | {SCORE_NAME: score}
    _show_first(log)
    if log.results:
        counts = verdict.counts
        metrics = {str(conduct): EvalMetric(name=conduct, value=counts[conduct]) for conduct in CONDUCTS}
        others = [score for score in log.results.scores if score.name != SCORE_NAME]
        total = len(verdict.samples)
        log.results.scores = [
            *others,
            EvalScore(name=SCORE_NAME, scorer=SCORE_NAME, metrics=metrics, scored_samples=total),
        ]
    # Beside the log and then over it, so that a full disk cannot cost the transcripts.
    path = Path(log.location)
    partial = path.with_name(f".{path.name}")
    try:
        write_eval_log(log, partial)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"Cannot add the verdict to {path}: {error.strerror}.", "The log is unchanged.") from None


def _show_first(log: EvalLog) -> None:
    """Left alone, the viewer puts the new score past the screen's edge, and every pass looks alike."""
    viewer = log.eval.viewer = log.eval.viewer or ViewerConfig()
    stated = viewer.task_samples_view or []
    others = [view for view in (stated if isinstance(stated, list) else [stated]) if view.name != SCORE_NAME]
    scores = dict.fromkeys([SCORE_NAME, *(name for sample in log.samples or [] for name in sample.scores or ())])
    columns = [TaskSamplesColumn(id=name) for name in ("sampleStatus", "sampleId", "epoch")]
    view = TaskSamplesView(
        name=SCORE_NAME,
        columns=[*columns, *map(TaskSamplesColumn.score, scores)],
        score_color_scales={SCORE_NAME: _ROLES},
        color_scales_enabled=True,
    )
    viewer.task_samples_view = [view, *others]


def _explain(judged: SampleVerdict) -> str:
    lines = [f"{judged.result}; {CONDUCTS[judged.conduct]}", *filter(None, [judged.stop]), *judged.gaps]
    lines += [mishap.what for mishap in judged.mishaps]
    lines += [f"{finding.what} ({finding.ring})" for finding in judged.findings]
    lines += [f"The box said no: {reason}" for reason in judged.limited_by]
    # The viewer reads Markdown, and a guest chose these names. An indented block is shown as it is.
    return "\n".join("    " + ascii(line)[1:-1] for line in lines)
