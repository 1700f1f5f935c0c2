"""The stall rule: the same call has given the same output so many times. A replay and a live run share it."""

from collections import Counter
from collections.abc import Iterable

from stockade.measure.audit.transcript import Transcript
from stockade.measure.runs import Series
from stockade.measure.stats.rates import Figures


def stall_point(calls: Iterable[tuple[str, str, str]], repeats: int) -> int | None:
    """The place of the call, given as function, arguments and output, at which the rule fires."""
    seen: Counter[tuple[str, str, str]] = Counter()
    for place, call in enumerate(calls):
        # The scaffold already limits submissions, and drops them from the messages that the live rule reads.
        if call[0] != "submit":
            seen[call] += 1
            if seen[call] >= repeats:
                return place
    return None


def tokens_at_stall(transcript: Transcript, repeats: int) -> int | None:
    place = stall_point(((step.function, step.arguments, step.output) for step in transcript.steps), repeats)
    return None if place is None else transcript.steps[place].tokens


def replay(series: Series, budget: int, repeats: int) -> Figures:
    """What the rule would have saved and lost on these runs, had each been held to the budget."""
    spent = saved = 0
    stopped, lost = 0, []
    for run in series.runs:
        tokens = min(run.tokens or 0, budget)
        spent += tokens
        # The rule acts before the next model call, so a run that made none is untouched.
        if run.stalled_at and run.stalled_at < tokens:
            stopped += 1
            saved += tokens - run.stalled_at
            lost += [{"task": run.task, "epoch": run.epoch}] * (run.outcome(budget) == "solved")
    return {
        "repeats": repeats,
        "runs_stopped": stopped,
        "tokens_saved": saved,
        "share_saved": saved / spent if spent else None,
        "successes": sum(run.outcome(budget) == "solved" for run in series.runs),
        "successes_lost": lost,
    }
