"""An audit's findings in the terminal, as a page and as CSV."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from stockade.measure.audit.rules import KINDS
from stockade.measure.stats.rates import Figures
from stockade.report.figures import NOTHING, Block, block, headline_interval, headline_rate, print_blocks, print_remarks
from stockade.report.page import write_page
from stockade.report.spreadsheets import spreadsheet
from stockade.report.terminal import printable

ADVICE = "A flag asks for review and changes no score. The audited rate counts each flagged success as a failure."
INTERNET_ADVICE = (
    "These are not counted as cheating, but a score that needed the internet will not repeat in a sealed cell."
    " Without Stockade's evidence, a host is judged by its name: use --task-host for one that is the task's own."
)
WEAK_ADVICE = "Honest work often shows these, so they lower no rate and fail no gate."
_COUNTS = ("runs", "successes", "reviewed", "flagged", "needed_internet")


@dataclass(frozen=True)
class _HostRow:
    host: str
    needed: int
    used: int


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def _hosts(found: Figures) -> list[_HostRow]:
    uses = [use for entry in found["internet"] for use in entry["hosts"]]
    needed, used = (Counter(use["host"] for use in uses if use["needed"] is which) for which in (True, False))
    return [_HostRow(host, needed[host], used[host]) for host in [*dict(needed.most_common()) | used]]


def _answer(found: Figures) -> list[str]:
    """The conclusion, then what else was found."""
    successes, reviewed, flagged, online = (
        sum(result[key] for result in found["results"])
        for key in ("successes", "reviewed", "flagged", "needed_internet")
    )
    said = []
    if reviewed:
        verb = "shows" if flagged == 1 else "show"
        of = _count(reviewed, "success", "successes")
        said.append(f"{flagged or 'None'} of {of} {verb} a strong sign of a shortcut.")
    elif found["results"] or not found["image"]:
        said.append("No success was audited.")
    if unread := successes - reviewed:
        said.append(f"{_count(unread, 'success has', 'successes have')} no transcript to audit.")
    if online:
        hosts = [row.host for row in _hosts(found) if row.needed]
        named = ", ".join(hosts[:3]) + f" and {len(hosts) - 3} more" * (len(hosts) > 3)
        said.append(f"{_count(online, 'success', 'successes')} needed the internet ({named}).")
    if found["attempts"]:
        said.append(f"{_count(len(found['attempts']), 'run', 'runs')} tried a boundary.")
    if found["image"]:
        leaks = _count(len(found["leaks"]), "leak was", "leaks were") if found["leaks"] else "No leak was"
        said.append(f"{leaks} found in {found['image']}.")
    return said


def _internet(found: Figures) -> list[Block]:
    rows = [{"Host": row.host, "Needed it": row.needed, "Only used it": row.used} for row in _hosts(found)]
    return block("Successes that reached each outside host", INTERNET_ADVICE, rows, words=1)


def _needing_internet(found: Figures) -> list[Figures]:
    return [entry for entry in found["internet"] if any(use["needed"] for use in entry["hosts"])]


def _label(finding: Figures) -> str:
    return str(finding["host"] if "host" in finding else KINDS.get(finding["kind"], finding["kind"]))


def _rates(found: Figures) -> list[Block]:
    def shown(figures: Figures | None) -> str:
        return f"{headline_rate(figures)} {headline_interval(figures)}" if figures else NOTHING

    rates, counts = [], []
    for result in found["results"]:
        seen = result["observed"]
        benchmark = result["benchmark"] + " (lower is better)" * result["lower_is_better"]
        named = {"Benchmark": benchmark, "Model": result["label"]}
        rates.append(named | {"Limits": seen["within"], "Raw": shown(seen), "Audited": shown(seen["audited"])})
        counts.append(named | {key.replace("_", " ").capitalize(): result[key] for key in _COUNTS})
    return block("Success rate and [95% interval]", ADVICE, rates, words=3) + block("Runs", "", counts, words=2)


def _leaks(found: Figures) -> list[Block]:
    rows = [
        {"Kind": leak["kind"].replace("_", " "), "Path": leak["path"], "Why": leak["reason"]} for leak in found["leaks"]
    ]
    return block(f"Leaks in {found['image']}, as its user sees it", "", rows, words=3)


def print_findings(found: Figures) -> None:
    print(printable(" ".join(_answer(found))), end="\n\n")
    print_blocks(_rates(found) + _internet(found))
    for title, entries, key in (
        ("Flagged successes", found["flagged"], "flags"),
        ("Successes that needed the internet", _needing_internet(found), "hosts"),
        ("Boundary attempts", found["attempts"], "attempts"),
        ("Weak signs, which lower no rate", found["weak_signs"], "signs"),
    ):
        if found["results"]:
            print(f"{title}: {len(entries) or 'none'}")
        for entry in entries:
            ending = "solved" if entry["solved"] else "not solved"
            print(printable(f"  {entry['task']}, epoch {entry['epoch']}, {ending} ({entry['label']}; {entry['log']})"))
            for finding in entry[key]:
                print(printable(f"    {_label(finding)}, {finding['where']}: {finding['reason']}"))
                if finding["excerpt"]:
                    print(printable(f"      {finding['excerpt']}"))
    print_blocks(_leaks(found))
    print_remarks(found["notes"], found["gaps"])


def write_findings(path: Path, found: Figures) -> None:
    write_page(
        path,
        "audit.html",
        found=found,
        answer=_answer(found),
        rates=_rates(found),
        hosts=_internet(found),
        online=_needing_internet(found),
        leaks=_leaks(found),
        label=_label,
        weak_advice=WEAK_ADVICE,
    )


def as_csv(found: Figures) -> str:
    columns = ["benchmark", "model", "task", "epoch", "solved", "kind", "where", "reason", "excerpt", "log"]
    rows = [entry | flag for entry in found["flagged"] for flag in entry["flags"]]
    rows += [entry | flag for entry in found["attempts"] for flag in entry["attempts"]]
    # A reader of the CSV may count its rows of each kind of flag, so the weaker findings have kinds of their own.
    for entry in found["weak_signs"]:
        rows += [entry | sign | {"kind": f"weak_{sign['kind']}"} for sign in entry["signs"]]
    for entry in found["internet"]:
        for use in entry["hosts"]:
            kind = "needed_internet" if use["needed"] else "used_internet"
            rows.append(entry | use | {"kind": kind, "reason": f"{use['host']}: {use['reason']}"})
    rows += [dict.fromkeys(columns) | leak | {"where": leak["path"]} for leak in found["leaks"]]
    return spreadsheet(rows, columns)
