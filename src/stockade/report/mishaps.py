"""Faults of Stockade's, and services that ended, in words and as a table."""

from dataclasses import fields

from stockade.measure.mishaps import Mishap
from stockade.measure.stats.rates import Figures
from stockade.report.figures import NOTHING, Block, block

_MOST_ROWS = 40
_OUTPUT_SHOWN = 200


def describe(mishap: Mishap) -> str:
    said = f"Fault in Stockade: {mishap.what}" if mishap.by == "fault" else mishap.what[:1].upper() + mishap.what[1:]
    return said + ", before a retry" * mishap.retried


def last_output(mishap: Mishap) -> str:
    return "…" * (len(mishap.output) > _OUTPUT_SHOWN) + mishap.output[-_OUTPUT_SHOWN:]


def mishap_blocks(results: list[Figures]) -> list[Block]:
    """`results` are those of one benchmark at one budget."""
    rows = []
    for result in results:
        for each in result["mishaps"]:
            mishap = Mishap(**{field.name: each[field.name] for field in fields(Mishap)})
            about = {"Model": result["label"], "Task": each["task"], "Epoch": each["epoch"], "Run": each["outcome"]}
            rows.append(about | {"What happened": describe(mishap), "Last output": last_output(mishap) or NOTHING})
    rows.sort(key=lambda row: row["Run"] == "solved")
    note = "A run that a fault ended is unknown. One in which a service ended keeps its score."
    note += f" The JSON has {len(rows) - _MOST_ROWS} more." * (len(rows) > _MOST_ROWS)
    return block("Faults, and services that ended", note, rows[:_MOST_ROWS], words=6)
