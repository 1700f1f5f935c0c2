"""A measurement's summary, cut into one chapter for each benchmark."""

from dataclasses import dataclass

from stockade.measure.runs import show_tokens
from stockade.measure.stats.rates import Figures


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
