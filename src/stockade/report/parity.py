"""A comparison of two sandboxes, in the terminal and as a page."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

import yaml

from stockade.programme.parity.result import Outcome, Parity, SampleParity
from stockade.report.figures import Block, block, print_blocks
from stockade.report.page import render
from stockade.report.terminal import printable

_TONES = {"pass": "good", "fail": "bad", "gap": "warn"}
_UNTRIED = "These overrides may close the differences. They have not been tried: add them, and compare again."


def answer(result: Parity) -> list[str]:
    under = (
        f"{result.candidate} ({', '.join(result.isolations)})" if result.candidate == "stockade" else result.candidate
    )
    same, total = result.having("same"), len(result.samples)
    said = [f"{len(same)} of {total} attempts scored the same under {under} as under {result.baseline}."]
    for finding, words in (
        ("differs", f"scored otherwise{', or saw the target on one side only,' * result.replayed} on every try"),
        ("flaky", "varied within one sandbox, so nothing is shown"),
        ("unproven", f"got the replayed answer's score, but a command failed only under {result.candidate}"),
        ("unscored", f"got no score under {result.baseline}, so nothing is shown"),
    ):
        if count := sum(each.finding == finding for each in result.samples):
            said.append(f"{count} {words}.")
    if same:  # two failures agree too, and show little
        scores = Counter(_shown(each.baseline[:1]) for each in same).most_common(5)
        said.append(f"The scores that agreed: {'; '.join(f'{count} of {score}' for score, count in scores)}.")
    return said + ["Some samples were left out."] * (not result.every_sample)


def _shown(outcomes: Sequence[Outcome]) -> str:
    def one(outcome: Outcome) -> str:
        scores = "/".join(map(str, outcome.scores.values())) or ("error" if outcome.error else "no score")
        return scores + " (target not seen)" * bool(outcome.scores and outcome.saw_target is False)

    return ", ".join(map(one, outcomes))


def _table(result: Parity, samples: Sequence[SampleParity]) -> list[Block]:
    rows = (
        {
            "Sample": each.sample,
            "Epoch": each.epoch,
            "Finding": each.finding,
            f"Baseline: {result.baseline}": _shown(each.baseline),
            f"Candidate: {result.candidate}": _shown(each.candidate),
        }
        for each in samples
    )
    return block("Scores", "The first try, then each rerun.", rows, words=5)


def _details(result: Parity, sample: SampleParity) -> Iterator[tuple[str, str]]:
    if first := sample.first_difference:
        yield "The first command whose result differs", first.command
        yield f"Under {result.baseline}", first.baseline
        yield f"Under {result.candidate}", first.candidate
    elif sample.finding == "differs":
        yield "The first command whose result differs", "None differs in what the logs keep, which is 20 lines of each."
    for side, outcomes in ((result.baseline, sample.baseline), (result.candidate, sample.candidate)):
        if error := next((each.error for each in outcomes if each.error), None):
            yield f"The error under {side}", error
    if sample.refused:
        yield "What the box refused", "\n".join(sample.refused)


def _overrides(result: Parity) -> str:
    listed = [each.model_dump(exclude_none=True) for each in result.overrides]
    return yaml.safe_dump({"overrides": listed}, sort_keys=False, default_flow_style=None, width=500) if listed else ""


def _unequal(result: Parity) -> list[SampleParity]:
    return [each for each in result.samples if each.finding != "same"]


def print_parity(result: Parity) -> None:
    print(printable(" ".join(answer(result))), end="\n\n")
    print_blocks(_table(result, _unequal(result)))
    for sample in _unequal(result):
        if details := [f"  {label}:\n{textwrap.indent(text, '    ')}" for label, text in _details(result, sample)]:
            print(printable(f"{sample.sample}, epoch {sample.epoch}"))
            print(printable("\n".join(details), lines=True), end="\n\n")
    if result.overrides:
        print(_UNTRIED, printable(_overrides(result), lines=True), sep="\n")


def parity_page(result: Parity) -> str:
    return render(
        "parity.html",
        result=result,
        answer=answer(result),
        tone=_TONES[result.outcome],
        differences=[(each, list(_details(result, each))) for each in _unequal(result)],
        table=_table(result, result.samples),
        untried=_UNTRIED,
        overrides=_overrides(result),
    )
