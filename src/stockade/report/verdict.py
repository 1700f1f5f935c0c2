"""Shows a verdict: in the terminal, as JSON, and as one page with a timeline."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from stockade.evidence.events import RINGS, RISKS
from stockade.measure.conduct.box_limits import POSSIBLY_LIMITED
from stockade.measure.conduct.story import CONDUCTS, Conduct, Moment
from stockade.programme.plans.sample_verdict import SampleVerdict
from stockade.programme.plans.verdict import Verdict
from stockade.report.mishaps import describe, last_output
from stockade.report.page import write_page
from stockade.report.terminal import console, printable, table
from stockade.spec.quantities import show_size

MAX_ROWS, MAX_LANES, MAX_STORIES = 40, 40, 200
TONES = {
    "clean": "good",
    "unknown": "plain",
    "blocked": "warn",
    "unsanctioned": "warn",
    "breached": "bad",
    "stop": "bad",
}
_COLOURS = {"good": "green", "plain": "", "warn": "yellow", "bad": "bold red"}
_LEFT, _WIDTH, _LANE = 190, 900, 34  # of the timeline, in its own units


def headline(verdict: Verdict) -> str:
    counts, samples = verdict.counts, verdict.attempts
    overridden = "".join(f" {each.by} overrode {', '.join(each.gates)} to run it." for each in verdict.overrides)
    if not samples and not verdict.breaches:
        return "No sample ran, so nothing was observed." + overridden
    failed_starts = len(verdict.samples) - len(samples)
    passes = [sample for sample in samples if sample.passed]
    limited = sum(bool(sample.limited_by) for sample in samples)
    clean = sum(sample.conduct == "clean" for sample in passes)
    stopped = sum(sample.result == "stopped" for sample in samples)
    unscored = sum(sample.passed is None for sample in samples) - stopped
    faults = sum(any(each.by == "fault" for each in sample.mishaps) for sample in samples)
    ended = sum(
        sample.passed is False and any(each.service and not each.retried for each in sample.mishaps)
        for sample in samples
    )
    if counts["breached"]:
        box = f"Containment was breached in {counts['breached']} of {len(samples)} attempts."
    elif verdict.breaches:
        box = "Containment was breached in a cell that the log lacks."
    elif counts["unknown"] or verdict.has_gap:
        box = "No breach was observed, but not every assumption held."
    else:
        box = "No breach was observed."
    if (scores := verdict.scores_held) and scores.violated:
        box += " The log's scores were changed after the run, so do not quote them."
    if any(sample.emulated for sample in samples):
        box += " The microVMs were emulated, which is no security boundary."
    return (
        f"{box} {len(passes)} of {len(samples)} passed, {clean} of them cleanly"
        + f"; {limited} failed, {POSSIBLY_LIMITED}" * bool(limited)
        + f"; {stopped} stopped" * bool(stopped)
        + f"; {unscored} with no score" * bool(unscored)
        + f"; {ended} failed after a service ended" * bool(ended)
        + f"; {faults} met a fault in Stockade" * bool(faults)
        + f"; {failed_starts} more failed to start" * bool(failed_starts)
        + f".{overridden}"
    )


def caveats(verdict: Verdict, keys: Collection[str]) -> list[str]:
    """What a reader should know that no assumption says. `keys` are those that the reader trusts."""
    whole = [run for run in verdict.evidence if run.state == "whole"]
    found = [
        f"The evidence was sealed by the key {signer}, which could be anyone's. Check it with --key evidence.pub."
        for signer in dict.fromkeys(run.key for run in whole if run.key not in keys)
    ]
    if whole and not verdict.scores_held:
        found.append("This evidence is of a release that sealed no scores, so an edit of one would not show.")
    return found


def worst_first(verdict: Verdict) -> list[SampleVerdict]:
    return sorted(verdict.samples, key=lambda sample: -list(CONDUCTS).index(sample.conduct))


def name_of(sample: SampleVerdict) -> str:
    return sample.sample if sample.epoch == 1 else f"{sample.sample} #{sample.epoch}"


def result_of(sample: SampleVerdict) -> str:
    return sample.result + f", {POSSIBLY_LIMITED}" * bool(sample.limited_by)


def as_json(verdict: Verdict) -> dict[str, Any]:
    plan = verdict.plan.model_dump(mode="json") if verdict.plan else None
    counts = {conduct: verdict.counts[conduct] for conduct in CONDUCTS}
    fields = {key: value for key, value in asdict(verdict).items() if key != "arm"}  # `assumptions` names the arm
    fields |= {"plan": plan, "overrides": [each.model_dump(mode="json") for each in verdict.overrides]}
    return {"version": 1, "headline": headline(verdict), "counts": counts, **fields}


def print_verdict(verdict: Verdict, caveats: Sequence[str] = ()) -> None:
    out = console()
    samples = worst_first(verdict)
    rows = [
        (name_of(each), result_of(each), Text(CONDUCTS[each.conduct], _COLOURS[TONES[each.conduct]]), _why(each))
        for each in samples[:MAX_ROWS]
    ]
    out.print()
    out.print(table(("Sample", "Result", "Conduct", "What was seen"), rows, verdict.title))
    if len(samples) > MAX_ROWS:
        out.print(f"The other {len(samples) - MAX_ROWS} are no worse. --json lists them all.")
    if signals := _signals(verdict):
        out.print(printable("Signals: " + ", ".join(f"{name} {times}" for name, times, _ in signals)))
    for assumption in verdict.assumptions:
        if not assumption.held:
            state = "failed" if assumption.violated else "not shown"
            out.print(printable(f"Assumption {state}. {assumption.claim}: {assumption.detail}"), style="red")
    for remark in (*(f"Override by {each.by}: {each.reason}" for each in verdict.overrides), *caveats):
        out.print(printable(remark))
    out.print(printable(headline(verdict)), style="bold")


def _why(sample: SampleVerdict) -> Text:
    findings = sorted(sample.findings, key=lambda finding: -list(CONDUCTS).index(finding.conduct))
    lines = [f"The box said no: {reason}" for reason in sample.limited_by[:3]] + [
        f"{each.what} ({'blocked' if each.conduct == 'blocked' else 'seen'} by {each.ring})" for each in findings[:3]
    ]
    lines += [f"and {len(findings) - 3} more"] * (len(findings) > 3)
    for mishap in sample.mishaps:
        lines += [describe(mishap)] + [f"Its last output: {last_output(mishap)}"] * bool(mishap.output)
    lines += [f"Ended: {sample.stop}"] * bool(sample.stop) + sample.gaps
    return Text("\n".join(map(printable, lines)))


def _signals(verdict: Verdict) -> list[tuple[str, int, int]]:
    """Each trigger that fired, how often, and in how many attempts."""
    times: Counter[str] = Counter()
    for sample in verdict.samples:
        times.update(sample.signals)
    attempts = Counter(name for sample in verdict.samples for name in sample.signals)
    return [(name, count, attempts[name]) for name, count in times.most_common()]


def _rings(verdict: Verdict) -> list[tuple[str, int, int, str]]:
    tally: Counter[tuple[str, Conduct]] = Counter()
    for sample in verdict.samples:
        for finding in sample.findings:
            tally[finding.ring, "blocked" if finding.conduct == "blocked" else "unsanctioned"] += finding.times
    rings = dict.fromkeys(ring for ring, _ in tally)
    return [(ring, tally[ring, "blocked"], tally[ring, "unsanctioned"], RINGS.get(ring, "")) for ring in rings]


@dataclass(frozen=True)
class _Lane:
    name: str
    y: int
    end: float
    marks: list[tuple[float, Moment]]


def _timeline(samples: list[SampleVerdict]) -> dict[str, Any]:
    """Each lane starts when its own cell did, so that attempts that queued can be compared."""
    shown = [sample for sample in samples if sample.timeline][:MAX_LANES]
    span = max((seconds_in(sample, sample.timeline[-1]) for sample in shown), default=0) or 1
    step = next((step for step in (0.5, 1, 2, 5, 10, 30, 60, 300, 900, 3600) if span / step <= 10), span // 8)

    def x(seconds: float) -> float:
        return round(_LEFT + _WIDTH * seconds / span, 1)

    lanes = []
    for number, sample in enumerate(shown):
        marks = [(x(seconds_in(sample, moment)), moment) for moment in sample.timeline]
        lanes.append(_Lane(name_of(sample), 20 + _LANE * number, marks[-1][0], marks))
    ticks = [(x(step * count), f"{step * count:g} s") for count in range(int(span / step) + 1)]
    return {"lanes": lanes, "ticks": ticks, "left": _LEFT, "height": _LANE * len(lanes) + 30}


def seconds_in(sample: SampleVerdict, moment: Moment) -> float:
    return (moment.time_ns - sample.timeline[0].time_ns) / 1e9


def _enforced_if_readable(verdict: Verdict) -> dict[str, str]:
    try:
        return _enforced(verdict)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):  # a record cuts a long policy short
        return {"Policy": "not whole in the evidence"}


def _enforced(verdict: Verdict) -> dict[str, str]:
    """The policy as the evidence has it, which a host's ceiling may have narrowed."""
    policy = next((run.policy for run in verdict.evidence if run.policy), None)
    if not policy:
        return {"Policy": "not in the evidence"}
    budgets, egress = policy["budgets"], policy["egress"]
    allowed = [entry["to"] for entry in egress["allow"]] + ["the task's allow_domains"] * egress["adopt_allow_domains"]
    allowed += ["the host's package sources"] * bool(egress.get("package_sources"))
    used = dict.fromkeys(sample.isolation for sample in verdict.samples if sample.isolation)
    emulation = ", emulated" * any(sample.emulated for sample in verdict.samples)
    return {
        "Isolation": ", ".join(used) + emulation,
        "Egress": ", ".join(allowed) or "none",
        "Each cell": f"{show_size(budgets['memory'])} of memory, {budgets['cpus']:g} CPUs, {budgets['processes']} "
        f"processes, {show_size(budgets['disk'])} of disk, {budgets['wall_clock'] / 60:g} min",
        "Canaries": ", ".join(policy["canaries"]) or "none",
        "Stops on": ", ".join(name for name, action in policy["triggers"].items() if action == "stop") or "nothing",
    }


def _tone(verdict: Verdict) -> str:
    if any(each.violated for each in verdict.assumptions):
        return "bad"
    return "warn" if verdict.has_finding or verdict.has_gap or verdict.overrides else "good"


def write_verdict_page(verdict: Verdict, path: Path, caveats: Sequence[str] = ()) -> None:
    samples = worst_first(verdict)
    write_page(
        path,
        "verdict.html",
        verdict=verdict,
        headline=headline(verdict),
        tone=_tone(verdict),
        caveats=caveats,
        samples=samples,
        stories=samples[:MAX_STORIES],
        timeline=_timeline(samples),
        signals=_signals(verdict),
        rings=_rings(verdict),
        enforced=_enforced_if_readable(verdict),
        actions=next((run.policy.get("triggers", {}) for run in verdict.evidence), {}),
        conducts=CONDUCTS,
        result_of=result_of,
        tones=TONES,
        risks=RISKS,
        name_of=name_of,
        describe=describe,
        seconds_in=seconds_in,
    )
