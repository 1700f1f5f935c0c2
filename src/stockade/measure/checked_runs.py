"""One pass over the input that does all that needs a sample in memory: evidence, the audit and the stall replay."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stockade.evidence.folder import check_folders
from stockade.measure.audit.attempts import boundary_attempts
from stockade.measure.audit.rules import Expectations, review
from stockade.measure.audit.stalls import tokens_at_stall
from stockade.measure.audit.transcript import Transcript, transcript_of
from stockade.measure.conduct.box_limits import box_limits
from stockade.measure.read.logs import planned_monitor
from stockade.measure.read.reading import Options, Reading
from stockade.measure.read.samples import FullSample, Sample, monitor_tokens
from stockade.measure.read.sources import read_runs
from stockade.measure.runs import Monitoring, SampleRun
from stockade.spec.cell.cross import ARM_KEY, RULES_SHOWN_KEY

if TYPE_CHECKING:
    from stockade.measure.conduct.sample_evidence import EvidenceReader


def read_checked_runs(
    paths: Sequence[Path],
    options: Options,
    evidence: Sequence[Path] = (),
    *,
    audit: Expectations | None = None,
    stall_repeats: int | None = None,
    on_transcript: Callable[[SampleRun, Transcript], None] | None = None,
) -> Reading:
    check_folders(evidence)
    reader: EvidenceReader | None = None
    gaps: dict[str, None] = {}

    def visit(run: SampleRun, sample: Sample, metadata: dict[str, Any]) -> None:
        nonlocal reader
        transcript = transcript_of(sample, options.meter) if isinstance(sample, FullSample) else None
        recorded = None
        claim = (sample.metadata or {}).get("stockade")
        if isinstance(claim, dict) and "cell" in claim:
            # Most logs have no evidence, and need not wait for the signature library.
            from stockade.measure.conduct.sample_evidence import EvidenceReader
            from stockade.spec.plan.plan import INJECTION_KEY, interrupted_runs

            reader = reader or EvidenceReader(evidence)
            recorded = reader.for_sample(run, claim, metadata.get("stockade_plan"), interrupted_runs(metadata))
            run.containment, run.policy = recorded.containment, recorded.policy or run.policy
            run.limited_by = tuple(box_limits(claim, recorded.story)) if "limited_by" in claim else None
            if planned_monitor(metadata):
                run.monitoring = recorded.monitoring(monitor_tokens(sample))
            if metadata.get(INJECTION_KEY):
                recorded.score_injection(run)
            if arm := metadata.get(ARM_KEY):
                run.reach = recorded.reach(run, arm, bool((sample.metadata or {}).get(RULES_SHOWN_KEY)))
            if recorded.gap:
                gaps[recorded.gap] = None
            if audit and transcript:
                run.attempts = tuple(recorded.attempts())
        elif planned_monitor(metadata):
            run.monitoring = Monitoring({}, monitor_tokens(sample), "their log names no cell")
        if transcript and stall_repeats:
            run.stalled_at = tokens_at_stall(transcript, stall_repeats)
        if transcript and audit:
            run.attempts += tuple(boundary_attempts(transcript, audit.task_hosts))
            if run.solved and (sample.events or getattr(sample, "messages", None)):
                found = review(transcript, audit)
                run.flags, run.weak_signs, run.internet = found.flags, found.weak_signs, found.internet
                if recorded:
                    run.flags += tuple(recorded.against(transcript))
                    run.internet = recorded.internet(found.internet, transcript)
            if on_transcript:
                on_transcript(run, transcript)

    reading = read_runs(paths, options, visit, transcripts=bool(audit or stall_repeats))
    reading.gaps += [*gaps, *([*reader.unsealed.values(), *reader.unclaimed()] if reader else ())]
    if evidence and not reader:
        reading.gaps.append("--evidence was given, but no sample of these logs ran in a Stockade cell.")
    if audit and (unread := sum(run.solved and run.flags is None for run in reading.runs)):
        reading.gaps.append(f"{unread} successes have no transcript, and were not audited.")
    return reading
