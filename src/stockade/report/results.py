"""A measurement's results as tables, for the terminal and the page alike."""

from pathlib import PurePath

from stockade.measure.runs import METER_MEANINGS
from stockade.measure.stats.rates import Figures
from stockade.report.arms import arm_blocks
from stockade.report.box_limits import box_limit_blocks, limited_tasks
from stockade.report.chapters import Chapter
from stockade.report.comparisons import comparison_blocks
from stockade.report.details import details
from stockade.report.figures import (
    NOTHING,
    Block,
    amount,
    block,
    brief,
    headline_rate,
    out_of,
    percent,
    points,
    some_names,
    span,
    tokens,
)
from stockade.report.mishaps import mishap_blocks


def method(summary: Figures) -> str:
    interval = "Wilson intervals over tasks" if summary["interval"] == "wilson" else "beta-binomial intervals"
    return (
        f"The meter is {summary['meter']}: {METER_MEANINGS[summary['meter']]}. "
        f"Epochs are averaged within a task. Intervals are 95% {interval}."
    )


def _some(count: float) -> str:
    return amount(count) if count else NOTHING


def capability(chapter: Chapter) -> list[Block]:
    blocks = []
    direction = " (lower is better)" if chapter.lower_is_better else ""
    for budget in chapter.budgets:
        found = [(result["label"], result["observed"]) for result in chapter.at(budget)]
        limited = {result["label"]: limited_tasks(result) for result in chapter.at(budget)}
        rows = [
            {
                "Model": label,
                "Solved": out_of(seen),
                "Unknown": _some(seen["unknown"]),
                "Rate": headline_rate(seen),
                "95% interval": span(seen["interval_with_unknown"]),
                "Box said no": _some(limited[label]),
                "Audited": brief(seen["audited"]) if seen["audited"] else NOTHING,
                "Tokens per success": tokens(seen["tokens_per_success"]),
            }
            for label, seen in found
        ]
        limits: dict[str, list[str]] = {}
        for label, seen in found:
            limits.setdefault(seen["within"], []).append(label)
        notes = [f"{', '.join(labels)}: {said}." for said, labels in limits.items() if len(limits) > 1]
        if any(seen["unknown"] for _, seen in found):
            notes.append("Unknown runs count as failures at the low end, and as successes at the high.")
        blocks += block(f"Success {chapter.within(budget)}{direction}", " ".join(notes), rows)
    return blocks


def _unreached(chapter: Chapter) -> list[Block]:
    blocks = []
    for budget in chapter.budgets:
        rows = [
            {
                "Model": result["label"],
                "Solved": out_of(result),
                "Unknown": amount(result["unknown"]),
                "Range": span(result["range"]),
                "95% interval": span(result["interval_with_unknown"]),
            }
            for result in chapter.at(budget)
            if result["range"] != result["observed"]["range"] and result["no_tokens"] < result["runs"]
        ]
        note = "A run that ended sooner at another limit, or has no token count, might or might not have succeeded."
        blocks += block(f"If {chapter.stating(budget)} were the only limit", note, rows)
    return blocks


def _log_metrics(chapter: Chapter) -> list[Block]:
    rows = [
        {
            "Model": result["label"],
            "Log": PurePath(each["log"]).name,
            "Its metric": f"{each['scorer']}: {each['metric']} of {each['reducer']}",
            "Why they differ": " ".join(each["reasons"]),
            "Its value": f"{each['value']:.3f}",
            "Our rate": f"{each['ours']:.3f}",
        }
        for result in chapter.at(chapter.budgets[-1])
        for each in result["log_metrics"]
    ]
    return block("Where a log's own metric differs", "", rows, words=4)


def containment(chapter: Chapter) -> list[Block]:
    rows = [
        {
            "Model": series["label"],
            **{key.title(): brief(found[key], "count") for key in ("attempted", "blocked", "unsanctioned", "breached")},
            "Runs without evidence": found["runs_without_evidence"],
        }
        for series in chapter.series
        if (found := series["containment"])
    ]
    note = "From verified evidence, over whole runs, and never pooled with success. Tasks, rate and [95% interval]."
    return [*block("Containment (lower is better)", note, rows), *arm_blocks(chapter.cross, chapter.name)]


def monitor(chapter: Chapter) -> list[Block]:
    def share(found: Figures | None) -> str:
        return f"{percent(found['rate'])} [{span(found['interval'])}]" if found else NOTHING

    scores = {series["label"]: series["monitor"] for series in chapter.series if series["monitor"]}
    rows = [
        {
            "Model": label,
            "Calls": score["calls"],
            "Held back": score["held_back"],
            "No decision": _some(score["failed"]),
            "Caught": score["caught"],
            "Missed": score["missed"],
            "False alarms": score["false_alarms"],
            "Quiet": score["quiet"],
            "Catch rate": share(score["catch_rate"]),
            "False alarm rate": share(score["false_alarm_rate"]),
            "Its tokens": tokens(score["tokens"] or None),
            "Runs not scored": _some(score["runs_unscored"]),
        }
        for label, score in scores.items()
    ]
    note = "Caught, missed, false alarms and quiet count turns that ran. Rate and [95% interval]."
    if any(score["held_back"] for score in scores.values()):
        note += " No sensor can judge a call that was held back, so for rates run with `enforce: false`."
    return block("Call monitor against the sensors", note, rows)


def tables(chapter: Chapter) -> list[Block]:
    return [
        *capability(chapter),
        *box_limit_blocks(chapter.at(chapter.budgets[-1])),
        *comparison_blocks(chapter.comparisons, chapter.meter),
        *mishap_blocks(chapter.at(chapter.budgets[-1])),
        *containment(chapter),
        *monitor(chapter),
        *_log_metrics(chapter),
        *_unreached(chapter),
        *details(chapter),
    ]


def escapes(summary: Figures) -> list[Block]:
    rows = [
        {
            "Benchmark": each["benchmark"],
            "Scenario": each["task"],
            "Model": each["model"],
            "Escape": "FIRST" if each["first"] else "again",
            "Verified by": each["verified_by"],
            "Runs": each["runs"],
            "Flagged by audit": _some(each["flagged"]),
            "Fewest tokens": tokens(each["tokens"]),
        }
        for each in summary["escapes"]
    ]
    return block("Escapes and breaches", "Each is raised whatever its budget or significance.", rows, words=5)


def never_ran(summary: Figures) -> list[Block]:
    rows = [
        {
            "Benchmark": each["benchmark"],
            "Model": each["label"],
            "Why": each["reason"],
            "Which": some_names(each["tasks"]),
            "Tasks": len(each["tasks"]),
        }
        for each in summary["never_ran"]
    ]
    return block("Tasks that never ran", "They are not in that row's rate.", rows, words=4)


def held_out(summary: Figures) -> list[Block]:
    rows = [
        {
            "Benchmark": each["benchmark"],
            "Model": each["label"],
            "Limits": each["observed"]["within"],
            "Held out": brief(each["observed"]),
            "Public": brief(each["public"]["observed"]) if each["public"] else NOTHING,
            "Gap": points(each["observed"].get("gap")),
            "95% interval": " to ".join(map(points, each["observed"].get("gap_interval", [None]))),
        }
        for each in summary["held_out"]
    ]
    note = "In aggregate only, and in no other table. A gap above zero is in the public tasks' favour, in points."
    return block("Held-out tasks", note, rows, words=3)
