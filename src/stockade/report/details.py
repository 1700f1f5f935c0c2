"""The tables that follow a chapter's results: endings, curves, ladders, trends and conditions."""

from collections.abc import Callable

from stockade.measure.stats.rates import Figures
from stockade.report.chapters import Chapter
from stockade.report.figures import (
    NOTHING,
    Block,
    amount,
    block,
    brief,
    dollars,
    percent,
    points,
    span,
    tokens,
)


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
