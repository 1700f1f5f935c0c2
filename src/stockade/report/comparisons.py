"""Paired comparisons and flips as tables."""

from stockade.measure.runs import show_tokens
from stockade.measure.stats.rates import Figures
from stockade.report.figures import NOTHING, Block, amount, block, points, some_names

_AT_LIMIT = "* The model that did not solve it met a limit, or solved it only beyond the budget."


def comparison_blocks(comparisons: list[Figures], meter: str) -> list[Block]:
    blocks = []
    for budget in sorted({each["budget"] for each in comparisons}):
        found = [each for each in comparisons if each["budget"] == budget]
        limits = {each["observed"][key] for each in found for key in ("first_within", "second_within")}
        bounds = {each["observed"]["budget"] for each in found}
        stating = f"{show_tokens(budget)} {meter} tokens"
        within = (
            limits.pop()
            if len(limits) == 1
            else f"within {f'{stating} and ' * (None not in bounds)}each row's own limits"
        )
        blocks += block(
            f"Paired {within}", _cautions(found), (_row(each, stating, len(bounds) > 1) for each in found), words=2
        )
        flips = [row for each in found if (row := _flips(each))]
        starred = any(each["observed"][f"flipped_{way}_at_limit"] for each in found for way in ("up", "down"))
        blocks += block(f"Flips {within}", _AT_LIMIT * starred, flips, words=5)
    return blocks


def difference(figures: Figures) -> str:
    return " to ".join(dict.fromkeys(map(points, figures["difference_range"])))


def _row(pair: Figures, stating: str, name_budget: bool) -> Figures:
    seen = pair["observed"]
    unreached = pair["difference_range"] not in (seen["difference_range"], [-1, 1])
    return {
        "From": pair["first"],
        "To": pair["second"],
        "Budget": show_tokens(seen["budget"]) if name_budget and seen["budget"] else NOTHING,
        "Shared tasks": pair["tasks"],
        "Solved": f"{amount(seen['first_solved'])} to {amount(seen['second_solved'])}",
        "Points": difference(seen),
        "Up": seen["better"],
        "Down": seen["worse"],
        "Undecided": seen["undecided"] or NOTHING,
        "Exact p": f"{seen['p']:.2g}",
        f"If {stating} were the only limit": difference(pair) if unreached else NOTHING,
    }


def _cautions(found: list[Figures]) -> str:
    said = (
        caution
        if all(caution in other["cautions"] for other in found)
        else f"{each['first']} to {each['second']}: {caution}"
        for each in found
        for caution in each["cautions"]
    )
    return " ".join(dict.fromkeys(said))


def _flips(pair: Figures) -> Figures | None:
    seen = pair["observed"]

    def marked(key: str) -> str:
        at_limit = set(seen[f"{key}_at_limit"])
        return some_names([task + "*" * (task in at_limit) for task in seen[key]])

    if not (seen["flipped_up"] or seen["flipped_down"] or seen["flips_undecided"]):
        return None
    return {
        "From": pair["first"],
        "To": pair["second"],
        "Newly solved": marked("flipped_up"),
        "No longer solved": marked("flipped_down"),
        "Solved by one, unknown for the other": some_names(seen["flips_undecided"])
        if seen["flips_undecided"]
        else NOTHING,
    }
