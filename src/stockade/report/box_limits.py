"""The failures that may be the box's, as a table."""

from stockade.measure.stats.rates import Figures
from stockade.report.figures import Block, block, some_names


def limited_tasks(result: Figures) -> float:
    return result["limited_by_box"]["count"] if result["limited_by_box"] else 0


def box_limit_blocks(results: list[Figures]) -> list[Block]:
    """`results` are those of one benchmark at one budget."""
    rows = [
        {"Model": result["label"], "Why": each["reason"], "Tasks": some_names(each["tasks"]), "Runs": each["runs"]}
        for result in results
        if result["limited_by_box"]
        for each in result["limited_by_box"]["reasons"]
    ]
    note = (
        "Each was refused something that Docker would have allowed, or did much work that gVisor slows. It keeps its "
        "score. To tell whether that cost it the task, run it again with `isolation: vm`, a larger budget or the "
        "egress that it lacked."
    )
    return block("Failures possibly limited by the box", note, rows, words=3)
