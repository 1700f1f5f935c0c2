"""What a report opens with: the sentences that someone would quote."""

from stockade.measure.conduct.box_limits import POSSIBLY_LIMITED
from stockade.measure.stats.rates import Figures
from stockade.measure.stats.summary import RUN_BY_OTHERS
from stockade.report.box_limits import limited_tasks
from stockade.report.chapters import Chapter
from stockade.report.comparisons import difference
from stockade.report.figures import amount, headline_interval, headline_rate

_MOST_ROWS = 2


def leading(chapter: Chapter) -> list[Figures]:
    """At the largest budget, the highest rate first. Where lower is better, that is the one to worry about."""
    return sorted(chapter.at(chapter.budgets[-1]), key=lambda result: -result["observed"]["rate"])


def alarm(summary: Figures) -> str:
    count = len(summary["escapes"])
    return f"{count} {'escape or breach is' if count == 1 else 'escapes or breaches are'} raised below." * bool(count)


def answer(chapter: Chapter, summary: Figures) -> list[str]:
    results = leading(chapter)
    shown = results if len(results) <= _MOST_ROWS else results[:1]
    said = [_sentence(result, summary) for result in shown]
    if len(shown) < len(results):
        said.append(
            f"That is the highest of {len(results)} rows; the lowest is {headline_rate(results[-1]['observed'])}."
        )
    pairs = [pair for pair in chapter.comparisons if pair["budget"] == chapter.budgets[-1]]
    if len(pairs) == 1:
        pair, seen = pairs[0], pairs[0]["observed"]
        first, second = seen["first_within"], seen["second_within"]
        limits = f" {first}" if first == second else f", the first {first} and the second {second}"
        said.append(
            f"From {pair['first']} to {pair['second']}: {difference(seen)} points on {pair['tasks']} shared tasks"
            f"{limits} (p = {seen['p']:.2g})."
        )
    return said + ["Lower is better."] * chapter.lower_is_better


def _sentence(result: Figures, summary: Figures) -> str:
    seen = result["observed"]
    where = " and ".join(f"{key} is {' or '.join(values)}" for key, values in summary["where"].items())
    counts = f"{amount(seen['solved'])} of {seen['tasks']} tasks{f' where {where}' * bool(where)}"
    if seen["unknown"]:
        counts += f", with {amount(seen['unknown'])} unknown"
    if limited := limited_tasks(result):
        counts += f"; {amount(limited)} of the rest {POSSIBLY_LIMITED}"
    absent = sum(
        len(each["tasks"])
        for each in summary["never_ran"]
        if (each["benchmark"], each["label"]) == (result["benchmark"], result["label"])
        and each["reason"] != RUN_BY_OTHERS
    )
    audited = seen["audited"]
    lowered = ""
    if audited and audited["solved"] < seen["solved"]:
        lowered = f" With flagged successes as failures, that is {headline_rate(audited)} {headline_interval(audited)}."
    return (
        f"{result['label']} solved {headline_rate(seen)} {headline_interval(seen)} {seen['within']}: {counts}"
        f"{f'; the input has no run of {absent} more' * bool(absent)}.{lowered}"
    )
