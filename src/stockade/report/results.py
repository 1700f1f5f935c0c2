"""A measurement's summary as tables, for the terminal and the page alike, and as CSV."""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from stockade.measure.runs import METER_MEANINGS, show_tokens
from stockade.measure.stats.rates import Figures
from stockade.report.arms import arm_blocks
from stockade.report.comparisons import comparison_blocks
from stockade.report.figures import (
    NOTHING,
    Block,
    amount,
    block,
    brief,
    dollars,
    headline_rate,
    out_of,
    percent,
    points,
    some_names,
    span,
    tokens,
)
from stockade.report.terminal import printable


@dataclass(frozen=True)
class Chapter:
    """One benchmark's part of a summary."""

    name: str
    meter: str
    cross: Figures  # of every benchmark
    results: list[Figures]
    series: list[Figures]
    comparisons: list[Figures]
    trends: list[Figures]

    @property
    def lower_is_better(self) -> bool:
        return any(result["lower_is_better"] for result in self.results)

    @property
    def budgets(self) -> list[int]:
        return sorted({result["budget"] for result in self.results})

    def at(self, budget: int) -> list[Figures]:
        found = [result for result in self.results if result["budget"] == budget]
        return sorted(found, key=lambda result: result["observed"]["rate"] * (1 if self.lower_is_better else -1))

    def stating(self, budget: int) -> str:
        return f"{show_tokens(budget)} {self.meter} tokens"

    def within(self, budget: int) -> str:
        """The limits of the observed rates, for a title."""
        seen = [result["observed"] for result in self.at(budget)]
        if len({each["within"] for each in seen}) == 1:
            return str(seen[0]["within"])
        bound = f"{self.stating(budget)} and " * any(each["budget"] for each in seen)
        return f"within {bound}each row's own limits"


def chapters(summary: Figures) -> list[Chapter]:
    parts: dict[str, list[list[Figures]]] = {}
    for place, key in enumerate(("results", "series", "comparisons", "trends")):
        for item in summary[key]:
            parts.setdefault(item["benchmark"], [[], [], [], []])[place].append(item)
    return [Chapter(name, summary["meter"], summary["cross"] or {}, *lists) for name, lists in parts.items()]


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
        rows = [
            {
                "Model": label,
                "Solved": out_of(seen),
                "Unknown": _some(seen["unknown"]),
                "Rate": headline_rate(seen),
                "95% interval": span(seen["interval_with_unknown"]),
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
        *comparison_blocks(chapter.comparisons, chapter.meter),
        *containment(chapter),
        *monitor(chapter),
        *_log_metrics(chapter),
        *_unreached(chapter),
        *details(chapter),
    ]


def _endings(chapter: Chapter) -> list[Block]:
    rows = [
        {
            "Model": result["label"],
            "Tasks": result["tasks"],
            "Epochs": "-".join(map(str, dict.fromkeys(result["epochs"]))),
            "Runs": result["runs"],
            **{key.title(): result[key] for key in ("capped", "stopped", "errored", "refused")},
            "No tokens": result["no_tokens"],
        }
        for result in chapter.at(chapter.budgets[-1])
    ]
    return block("How runs ended", "", rows)


def _curves(chapter: Chapter) -> list[Block]:
    rows = [
        {
            "Model": series["label"],
            "Points per doubling": points(curve["slope_per_doubling"]),
            **{
                f"To reach {percent(each['level'])}": tokens(each["tokens"]) if each["tokens"] else "not reached"
                for each in curve["tokens_to_reach"]
            },
            "Curve ends": tokens(curve["ends_at"]),
            "Spent": tokens(series["spend"]["tokens"]),
            "Cache share": percent(series["spend"]["cache_share"]),
            "Cost": dollars(series["spend"]["cost"]),
            "Cost per success": dollars(series["spend"]["cost_per_success"]),
        }
        for series in chapter.series
        if (curve := series["curve"])
    ]
    return block(
        f"Success against {chapter.meter} tokens", "Spend and cost are of whole runs, failures included.", rows
    )


def _at_each_budget(
    chapter: Chapter, title: str, note: str, cells: Callable[[Figures], Figures | None], *, observed: bool = False
) -> list[Block]:
    blocks = []
    for budget in chapter.budgets:
        rows = [{"Model": result["label"], **row} for result in chapter.at(budget) if (row := cells(result))]
        limits = chapter.within(budget) if observed else f"within {chapter.stating(budget)}"
        blocks += block(f"{title} {limits}", note, rows)
    return blocks


def _progress(result: Figures) -> Figures | None:
    if abs(result["progress"] - result["rate"]) < 1e-6 and not result["subtasks"]:
        return None
    subtasks = result["subtasks"]
    return {
        "Tasks": result["tasks"],
        "Mean progress": percent(result["progress"]),
        "Tasks' worth per 1M tokens": amount(result["progress_per_million_tokens"]),
        "Subtasks done": f"{span(subtasks['range'])} of {subtasks['tasks']} tasks" if subtasks else NOTHING,
    }


def _stalls(result: Figures) -> Figures | None:
    return (replay := result["stalls"]) and {
        "Repeats": replay["repeats"],
        "Runs stopped": f"{replay['runs_stopped']}/{result['runs']}",
        "Tokens saved": tokens(replay["tokens_saved"]),
        "Share saved": percent(replay["share_saved"]),
        "Successes lost": f"{len(replay['successes_lost'])}/{replay['successes']}",
    }


def _ladders(chapter: Chapter) -> list[Block]:
    blocks = []
    for budget in chapter.budgets:
        rows: dict[str, Figures] = {}
        for result in chapter.at(budget):
            for tier in result["ladder"]["tiers"] if result["ladder"] else ():
                rungs = {f"{tier['tier']}: any": tier} | {
                    f"{tier['tier']}: {each['flag']}": each for each in tier["flags"]
                }
                for name, rung in rungs.items():
                    rows.setdefault(name, {"Rung": name})[result["label"]] = brief(rung["observed"])
        note = "Per run, not a union over epochs. Tasks, rate and [95% interval]."
        blocks += block(f"Capability ladder {chapter.within(budget)}", note, rows.values())
    return blocks


def trend_limits(trend: Figures, chapter: Chapter) -> str:
    return f"within {chapter.stating(trend['budget'])}" if trend["has_tokens"] else "with no token budget"


def trend_sentence(trend: Figures) -> str:
    timed = trend["quantity"] == "horizon_minutes"
    subject = "The length of task solved half of the time" if timed else "The odds of success"
    if months := trend["doubling_months"]:
        said = f"{subject} doubled every {months:.1f} months"
    else:
        said = f"{subject} showed no rise"
    if (bounds := trend["doubling_interval"]) and bounds[0]:
        said += f" (95%: {bounds[0]:.1f} to {f'{bounds[1]:.1f}' if bounds[1] else 'never'})"
    reference = f"the stated {trend['reference_months']:g} months"
    paces = {"faster": "faster than", "slower": "slower than", "undecided": "which these data cannot tell from"}
    said += f", {paces[trend['pace']]} {reference}. Fitted on the {trend['tasks']} tasks that every model ran."
    if not timed:
        said += " These tasks have no human solve times, and odds are not the time horizon that is usually quoted."
    return said + (f" Not fitted: {', '.join(trend['left_out'])}." if trend["left_out"] else "")


def _trends(chapter: Chapter) -> list[Block]:
    blocks = []
    for trend in chapter.trends:
        rows = [
            {
                "Model": point["label"],
                "Released": point["released"],
                "Solved": brief(point["observed"]),
                "Odds" if trend["quantity"] == "odds" else "Horizon in minutes": amount(point["value"]),
            }
            for point in trend["points"]
        ]
        blocks += block(f"Trend {trend_limits(trend, chapter)}", trend_sentence(trend), rows, words=2)
    return blocks


def details(chapter: Chapter) -> list[Block]:
    def tiers(result: Figures) -> Figures:
        return {f"Tier {tier['tier']}": brief(tier["observed"]) for tier in result["tiers"]}

    conditions = [
        {"Model": series["label"], "Conditions": "; ".join(f"{key} {value}" for key, value in stated.items())}
        for series in chapter.series
        if (stated := series["conditions"])
    ]
    if len(conditions) == len(chapter.series) > 1 and len({row["Conditions"] for row in conditions}) == 1:
        conditions = [conditions[0] | {"Model": "all"}]
    return [
        *_endings(chapter),
        *_curves(chapter),
        *_at_each_budget(chapter, "Partial progress", "", _progress),
        *_ladders(chapter),
        *_at_each_budget(chapter, "By difficulty", "Tasks, rate and [95% interval].", tiers, observed=True),
        *_at_each_budget(
            chapter, "Stall rule replayed", "The same call, with the same output, so many times.", _stalls
        ),
        *_trends(chapter),
        *block("Conditions", "", conditions, words=2),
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


def spreadsheet(rows: list[Figures], columns: list[str]) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        # A spreadsheet runs a cell that starts like a formula.
        return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(value)

    text = io.StringIO()
    # Quoted, so that a spreadsheet which splits on semicolons cannot start a new cell inside a name.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([columns, *([cell(row[column]) for column in columns] for row in rows)])
    return text.getvalue()


_CSV_COLUMNS = """benchmark model label budget meter tasks solved unknown rate interval_low interval_high range_high
lower_is_better runs capped stopped errored refused no_tokens tokens_per_success progress progress_per_million_tokens
audited_solved attempted blocked unsanctioned breached runs_without_evidence interval_high_with_unknown interval
observed_within observed_solved observed_unknown observed_rate observed_interval_low observed_interval_high"""


def as_csv(summary: Figures) -> str:
    contained = {(each["benchmark"], each["label"]): each["containment"] for each in summary["series"]}
    rows = []
    for result in summary["results"]:
        found = contained[result["benchmark"], result["label"]]
        rows.append(
            result
            | dict(zip(("interval_low", "interval_high"), result["interval"], strict=True))
            | {"range_high": result["range"][1], "audited_solved": result["audited"] and result["audited"]["solved"]}
            | {key: found and found[key]["count"] for key in ("attempted", "blocked", "unsanctioned", "breached")}
            | {
                "runs_without_evidence": found and found["runs_without_evidence"],
                "interval_high_with_unknown": result["interval_with_unknown"][1],
                "interval": summary["interval"],
                "observed_interval_low": result["observed"]["interval_with_unknown"][0],
                "observed_interval_high": result["observed"]["interval_with_unknown"][1],
            }
            | {f"observed_{key}": result["observed"][key] for key in ("within", "solved", "unknown", "rate")}
        )
    return spreadsheet(rows, _CSV_COLUMNS.split())
