"""The geometry of the report's plots. The template draws them as SVG, so their text is escaped like any other."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

from stockade.measure.runs import show_tokens
from stockade.measure.stats.rates import Figures
from stockade.measure.stats.statistics import line
from stockade.report.figures import brief, percent

WIDTH, HEIGHT, RIGHT, TOP = 540, 320, 522, 10
_ROW = 26
_LABEL_CHARACTERS = 26


@dataclass
class Plot:
    title: str
    caption: str
    left: int = 46
    height: int = HEIGHT
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    # Each is a CSS class, an SVG path and what to say on hover.
    shapes: list[tuple[str, str, str]] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)
    right: int = RIGHT

    @property
    def bottom(self) -> int:
        return self.height - 26

    def across(self, low: float, high: float) -> Callable[[float], float]:
        return lambda value: round(self.left + (value - low) / (high - low or 1) * (self.right - self.left), 1)

    def up(self, low: float, high: float) -> Callable[[float], float]:
        return lambda value: round(self.bottom - (value - low) / (high - low or 1) * (self.bottom - TOP), 1)


def _dot(x: float, y: float) -> str:
    return f"M{x - 4.5} {y}a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0 -9 0"


def _path(corners: Sequence[tuple[float, float]]) -> str:
    return "M" + "L".join(f"{x} {y}" for x, y in corners)


def curves(series: Sequence[Figures], budgets: Sequence[int], meter: str, colours: Mapping[str, str]) -> Plot | None:
    drawn = [(each["label"], each["curve"]["points"]) for each in series if each["curve"]]
    if not drawn:
        return None
    plot = Plot(
        f"Success against {meter} tokens",
        "Shading is what runs that were cut short might have added. Dashes mark the budgets.",
    )
    low = math.log10(min(points[0]["tokens"] for _, points in drawn))
    high = math.log10(max(points[-1]["tokens"] for _, points in drawn))
    x, y = plot.across(low, high), plot.up(0, 1)
    multiples = (1,) if high - low > 3.5 else (1, 3) if high - low > 1.5 else (1, 2, 5)
    ticks = [multiple * 10**power for power in range(int(high) + 1) for multiple in multiples]
    ticks = [tick for tick in ticks if low <= math.log10(tick) <= high] or [round(10**high)]
    plot.x_ticks = [(x(math.log10(tick)), show_tokens(tick)) for tick in ticks]
    plot.y_ticks = [(y(quarter / 4), percent(quarter / 4)) for quarter in range(5)]
    for budget in budgets:
        if low <= math.log10(budget) <= high:
            plot.shapes.append(("mark", f"M{x(math.log10(budget))} {TOP}V{plot.bottom}", show_tokens(budget)))
    for label, points in drawn:
        known, possible = ([(x(math.log10(at["tokens"])), y(at[key])) for at in points] for key in ("rate", "at_most"))
        if known != possible:
            plot.shapes.append((f"band {colours[label]}", _path(known + possible[::-1]) + "Z", label))
        plot.shapes.append((f"line {colours[label]}", _path(known), label))
        plot.legend.append((colours[label], label))
    return plot


def short_label(model: str, label: str) -> str:
    """Rows of one model differ only in their settings' values, so those are cut last."""
    model, settings = model.rpartition("/")[2], label.removeprefix(model)
    if len(model + settings) > _LABEL_CHARACTERS:
        settings = re.sub(r"(\(|, )[^ ,]+ ", r"\1", settings)
    name, tail = model + settings, min(max(len(settings), 13), 20)
    return name if len(name) <= _LABEL_CHARACTERS else f"{name[: _LABEL_CHARACTERS - 1 - tail]}…{name[-tail:]}"


def intervals(results: Sequence[Figures], limits: str, colours: Mapping[str, str]) -> Plot:
    caption = "Dots are rates, and lines their 95% intervals. Shading runs to the rate if every unknown run succeeded."
    plot = Plot(
        f"Success {limits}",
        caption,
        left=190,
        height=max(min(HEIGHT, 70 + 50 * len(results)), 36 + _ROW * len(results)),
    )
    x = plot.across(0, 1)
    plot.x_ticks = [(x(quarter / 4), percent(quarter / 4)) for quarter in range(5)]
    for place, result in enumerate(results):
        y = round(TOP + (place + 0.5) * (plot.bottom - TOP) / len(results), 1)
        label, colour = result["label"], colours[result["label"]]
        plot.y_ticks.append((y, short_label(result["model"], label)))
        seen = result["observed"]
        said = f"{label}: {brief(seen)} {seen['within']}"
        (low, high), (rate, at_most) = map(x, seen["interval_with_unknown"]), map(x, seen["range"])
        plot.shapes += [
            (f"band {colour}", f"M{rate} {y - 8}H{at_most}v16H{rate}Z", said),
            (f"line {colour}", f"M{low} {y - 4}v8m0 -4H{high}m0 -4v8", said),
            (f"dot {colour}", _dot(rate, y), said),
        ]
    return plot


def trend(found: Figures, limits: str, colours: Mapping[str, str]) -> Plot | None:
    points = [point for point in found["points"] if point["value"]]
    placed = [(date.fromisoformat(point["released"]).toordinal(), math.log2(point["value"])) for point in points]
    if not (fit := line(placed)):
        return None
    quantity = "Odds of success" if found["quantity"] == "odds" else "Time horizon in minutes"
    caption = f"The line is the fit. Dashes double every {found['reference_months']:g} months."
    plot = Plot(f"{quantity} {limits}, by release date", caption, right=RIGHT - 14)
    first, last = placed[0][0], placed[-1][0]
    start, end = (fit[0] * day + fit[1] for day in (first, last))
    stated = start + (last - first) / (365.25 / 12) / found["reference_months"]
    heights = [start, end, *(height for _, height in placed)]
    low, high = math.floor(min(heights) - 0.1), math.ceil(max(heights) + 0.1)
    x, y = plot.across(first - (last - first) / 30, last + (last - first) / 30), plot.up(low, high)
    days = [round(first + step * (last - first) / 4) for step in range(5)]
    plot.x_ticks = [(x(day), date.fromordinal(day).isoformat()[: 7 if last - first > 150 else 10]) for day in days]
    powers = range(low, high + 1, 1 + (high - low) // 9)
    plot.y_ticks = [(y(power), str(2**power) if power >= 0 else f"1/{2**-power}") for power in powers]
    inside = min(1, (high - start) / (stated - start))
    edge = x(first + inside * (last - first)), y(min(stated, high))
    plot.shapes.append(("mark", _path([(x(first), y(start)), edge]), "The stated doubling time"))
    plot.shapes.append(("line fit", _path([(x(first), y(start)), (x(last), y(end))]), "The fit"))
    for point, (day, height) in zip(points, placed, strict=True):
        plot.shapes.append((f"dot {colours[point['label']]}", _dot(x(day), y(height)), point["label"]))
        plot.legend.append((colours[point["label"]], point["label"]))
    return plot
