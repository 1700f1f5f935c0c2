"""Remembers a sample's cells across its retries, so that running it again hides nothing that happened before.

Inspect logs only a sample's last try, and keeps nothing of one that it cancelled because another sample failed.
"""

from collections import defaultdict

from stockade.engine.framing import Message
from stockade.harness import adapter
from stockade.measure.mishaps import earlier_cells

_KEPT = ("run", "evidence", "head", "cell", "outcome", "died", "died_by", "ended_services", "flag_out")
_cells: defaultdict[tuple[str, str, int], dict[str, Message]] = defaultdict(dict)


def _of(sample: "adapter.ActiveSample") -> dict[str, Message]:
    return _cells[adapter.lineage_of(sample), str(sample.sample.id), sample.epoch]


def remember(sample: "adapter.ActiveSample", summary: Message) -> None:
    _of(sample)[summary["cell"]] = {key: summary[key] for key in _KEPT if summary.get(key)}


def recall(sample: "adapter.ActiveSample") -> list[Message]:
    """Those of an earlier process are in the errors that Inspect carries over from its log."""
    for event in (event for retry in sample.error_retries for event in retry.events or ()):
        if event.event == "info" and event.source == "stockade" and isinstance(summary := event.data, dict):
            for cell in (*earlier_cells(summary), summary):
                if "cell" in cell:
                    remember(sample, cell)
    return list(_of(sample).values())
