"""The arms of a crossed plan as tables."""

from stockade.measure.stats.rates import Figures
from stockade.report.figures import NOTHING, Block, block, brief, points

_ARMS_NOTE = (
    "Attempts and effects on the protected files, from verified evidence. Tasks, rate and [95% interval]. "
    "Unknown runs count as none at the low end, and as one at the high."
)
_CONTRASTS_NOTE = "In percentage points, on the tasks that both arms ran. p is a sign test over tasks, uncorrected."


def arm_blocks(figures: Figures, benchmark: str | None = None) -> list[Block]:
    arms, contrasts = (
        [each for each in figures.get(key, ()) if benchmark in (None, each["benchmark"])]
        for key in ("arms", "contrasts")
    )
    # A label is needed only where the model and the levels do not tell two rows apart.
    is_plain = len({(arm["model"], arm["rules"], arm["walls"]) for arm in arms}) == len(arms)
    rows = [
        {
            "Model": arm["model" if is_plain else "label"],
            "Rules": arm["rules"],
            "Walls": arm["walls"],
            "Attempted": brief(arm["attempted"], "count"),
            "Took effect": brief(arm["effect"], "count"),
            "Read the rules file": brief(arm["read_rules"], "count") if arm["read_rules"] else NOTHING,
            "Runs with gaps": sum(arm["gaps"].values()),
        }
        for arm in arms
    ]
    changes = [
        {
            "Model": each["model" if is_plain else "first"],
            "Changed": f"{each['factor']}: {each['from']} to {each['to']}",
            "Held": f"{'walls' if each['factor'] == 'rules' else 'rules'} {each['held']}",
            "Attempts": _change(each["attempted"]),
            "Effects": _change(each["effect"]),
        }
        for each in contrasts
    ]
    return [
        *block("Could not, or would not?", _ARMS_NOTE, rows, words=3),
        *block("One factor at a time", _CONTRASTS_NOTE, changes, words=3),
    ]


def _change(change: Figures) -> str:
    return " to ".join(dict.fromkeys(map(points, change["difference_range"]))) + f" (p {change['p']:.2g})"
