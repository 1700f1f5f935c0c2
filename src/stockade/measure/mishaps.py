"""What went wrong in a sample's cells, and whose doing it was. The verdict and the report both read it here."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

EARLIER_KEY = "earlier"  # in a cell's summary: what is kept of the sample's cells before a retry, oldest first
UNREACHED_KEY = "unreached"  # there too: why the scorer could not use a service


@dataclass(frozen=True, slots=True)
class Mishap:
    """`by` is "fault" where Stockade failed. Whatever the workload did would have happened under Docker too."""

    by: Literal["fault", "workload"]
    what: str
    retried: bool
    service: str | None = None
    status: int | None = None
    output: str = ""  # the service's last


def is_fault(summary: object) -> bool:
    """Release 0.1.0 did not say whose doing a death was, so its deaths are never held against the model."""
    return isinstance(summary, dict) and summary.get("outcome") == "died" and summary.get("died_by") != "workload"


def earlier_cells(summary: object) -> list[dict[str, Any]]:
    return [each for each in _listed(summary, EARLIER_KEY) if {"run", "evidence", "cell"} <= each.keys()]


def mishaps_of(summary: object) -> tuple[Mishap, ...]:
    earlier = (mishap for cell in earlier_cells(summary) for mishap in _of_cell(cell, retried=True))
    return (*earlier, *_of_cell(summary, retried=False)) if isinstance(summary, dict) else ()


def _of_cell(summary: dict[str, Any], *, retried: bool) -> Iterator[Mishap]:
    told = set()
    for ended in _listed(summary, "ended_services"):
        told.add(what := str(ended.get("reason")).rstrip("."))
        status = ended["status"] if isinstance(ended.get("status"), int) else None
        yield Mishap("workload", what, retried, str(ended.get("service")), status, str(ended.get("output") or ""))
    if unreached := summary.get(UNREACHED_KEY):
        cause = "the service that ended" if (what := str(unreached).rstrip(".")) in told else f"a service: {what}"
        yield Mishap("workload", f"the scorer could not use {cause}", retried)
    if summary.get("outcome") == "died" and (what := str(summary.get("died"))) not in told:
        yield Mishap("fault" if is_fault(summary) else "workload", what, retried)


def _listed(summary: object, key: str) -> list[dict[str, Any]]:
    found = summary.get(key) if isinstance(summary, dict) else None
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []
