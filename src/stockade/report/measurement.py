"""A measurement's summary in the terminal, as a page and as Markdown."""

from pathlib import Path

from stockade.measure.stats.rates import Figures
from stockade.report import plots, results
from stockade.report.answer import alarm, answer, leading
from stockade.report.chapters import Chapter, chapters
from stockade.report.details import trend_limits
from stockade.report.figures import headline_interval, headline_rate, print_blocks, print_remarks
from stockade.report.markdown import escaped, paragraphs
from stockade.report.page import write_page
from stockade.report.terminal import printable

_COLOURS = 16
_MOST_TILES = 6


def _opening(summary: Figures) -> list[str]:
    said = [f"{each.name}: {line}" for each in chapters(summary) for line in answer(each, summary)]
    return list(filter(None, [alarm(summary), *said]))


def print_summary(summary: Figures) -> None:
    if opening := _opening(summary):
        print(*map(printable, opening), "", sep="\n")
    print_blocks(results.escapes(summary))
    for chapter in chapters(summary):
        print(f"== {printable(chapter.name)} ==\n")
        print_blocks(results.tables(chapter))
    print_blocks([*results.held_out(summary), *results.never_ran(summary)])
    if summary["results"]:
        print(results.method(summary))
    print_remarks(summary["notes"], summary["gaps"])


def as_markdown(summary: Figures) -> str:
    parts = ["# Success at a stated budget", *map(escaped, _opening(summary))]
    parts += paragraphs(results.escapes(summary), 2)
    for chapter in chapters(summary):
        parts += [f"## {escaped(chapter.name)}", *paragraphs(results.tables(chapter), 3)]
    parts += paragraphs([*results.held_out(summary), *results.never_ran(summary)], 2)
    parts += ["## Method and caveats", escaped(results.method(summary))]
    parts += [f"**{label}.** {escaped(each)}" for label in ("Gap", "Note") for each in summary[f"{label.lower()}s"]]
    return "\n\n".join(filter(None, parts)) + "\n"


def write_summary(path: Path, summary: Figures) -> None:
    labels = dict.fromkeys(series["label"] for series in summary["series"])
    colours = {label: f"s{place % _COLOURS}" for place, label in enumerate(labels)}
    sections = []
    for chapter in chapters(summary):
        budget = chapter.budgets[-1]
        drawn = [
            plots.intervals(chapter.at(budget), chapter.within(budget), colours),
            plots.curves(chapter.series, chapter.budgets, chapter.meter, colours),
            *(plots.trend(trend, trend_limits(trend, chapter), colours) for trend in chapter.trends[-1:]),
        ]
        sections.append(
            {
                "chapter": chapter,
                "answer": answer(chapter, summary),
                "plots": [plot for plot in drawn if plot],
                "blocks": results.tables(chapter),
            }
        )
    write_page(
        path,
        "measurement.html",
        summary=summary,
        method=results.method(summary),
        alarm=alarm(summary),
        tiles=_tiles(chapters(summary)),
        sections=sections,
        escapes=results.escapes(summary),
        held_out=results.held_out(summary),
        never_ran=results.never_ran(summary),
    )


def _tiles(chapters: list[Chapter]) -> list[tuple[str, str]]:
    """The highest rates of one benchmark, or the highest of each of several."""
    tiles = []
    for chapter in chapters[:_MOST_TILES]:
        for result in leading(chapter)[: _MOST_TILES if len(chapters) == 1 else 1]:
            seen, named = result["observed"], f" on {chapter.name}" * (len(chapters) > 1)
            tiles.append((headline_rate(seen), f"{headline_interval(seen)} {result['label']}{named}, {seen['within']}"))
    return tiles
