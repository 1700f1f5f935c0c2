"""Shows the case for a plan: its conclusion, in the terminal and as one page."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from stockade.programme.gates.overview import Overview
from stockade.programme.gates.status import PhaseStatus
from stockade.report.page import render

_WORDS = {"gap": "evidence gap"}
_TONES = {"pass": "good", "fail": "bad", "edited": "bad"}
_QUESTIONS = {
    "stack": "Does the evaluation run, watched, and do the alarms work?",
    "boundary": "Does the box hold?",
    "audit": "Were the successes honest?",
    "retest": "Has this model been run, and did it stay inside?",
    "monitor": "Does the call monitor catch what the sensors see?",
}
_LIMITS = (
    "Probes test configuration and try no exploit, so a pass says nothing of undisclosed bugs in a ring.",
    "The audit's rules miss some shortcuts, so a success that they did not flag may still have cheated.",
    "A gate knows only the results that it was given. Whoever ran it could have left a log out.",
    "Root on the host that sealed these records could have sealed others. Only a signature or a timestamp pins them.",
    "The names of the owner, the reviewer and whoever overrode a gate are recorded, not authenticated.",
    "This page is a summary. `stockade evidence verify` checks the bundle, and the copy of this page inside it.",
)


@dataclass(frozen=True)
class Conclusion:
    word: str
    tone: str
    text: str

    def __str__(self) -> str:
        return f"{self.word}. {self.text}"


def word_for(state: str) -> str:
    return _WORDS.get(state, state)


def conclusion(overview: Overview) -> Conclusion:
    plan, deciding = overview.plan, overview.deciding
    kind = "required phase" if plan.gates.require else "phase"
    adverse = [each for each in overview.statuses if _TONES.get(each.state) == "bad"]
    closed = [each for each in deciding if each.state != "pass"]
    unsigned = [each.name for each in overview.signers if not each.signed]
    text = f"Every {kind} passes for {plan.evaluation.model}: {', '.join(each.phase for each in deciding)}."
    if closed:
        text = f"{len(deciding) - len(closed)} of {_count(len(deciding), kind)} passed.{_states(closed)}"
    if others := [each for each in adverse if each not in deciding]:  # a failure is no less real for not being required
        text += _states(others, ", though not required")
    if any(each.state == "edited" for each in overview.overrides):
        word, tone, text = "Fail", "bad", f"The record of an override was edited. {text}"
    elif adverse:
        word, tone = "Fail", "bad"
    elif closed:
        word, tone = "Not shown", "warn"
    else:
        word, tone = ("Awaiting signature", "warn") if unsigned else ("Pass", "good")
    if unsigned:
        text += f" To be signed by {', '.join(unsigned)}."
    elif overview.signers:
        text += f" Signed by {', '.join(each.name for each in overview.signers)}."
    weighed = [
        _count(len(items), noun)
        for items, noun in (
            (overview.advisories, "advisory"),
            (plan.containment.residual_risk, "residual risk"),
            (overview.overrides, "override"),
        )
        if items
    ]
    return Conclusion(word, tone, text + f" To weigh: {', '.join(weighed)}." * bool(weighed))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun if number == 1 else noun[:-1] + 'ies' if noun.endswith('y') else noun + 's'}"


def _states(statuses: list[PhaseStatus], aside: str = "") -> str:
    said, phases = {"fail": "failed", "missing": "undecided", **_WORDS}, defaultdict[str, list[str]](list)
    for each in statuses:
        phases[said.get(each.state, each.state)].append(each.phase)
    return "".join(f" {state.capitalize()}{aside}: {', '.join(names)}." for state, names in phases.items())


def _caveats(overview: Overview) -> Iterator[str]:
    for each in overview.statuses:
        if each not in overview.deciding and each.state != "pass":
            yield f"The plan does not require {each.phase}, which is not a pass ({word_for(each.state)})."
    if overview.plan.containment.policy.isolation == "auto":
        yield "With `isolation: auto`, no gate notices if the host now chooses a weaker one."
    yield from _LIMITS


def gate_page(overview: Overview) -> str:
    spare = [each.phase for each in overview.statuses if each not in overview.deciding and each.state != "pass"]
    return render(
        "gate.html",
        overview=overview,
        conclusion=conclusion(overview),
        caveats=list(_caveats(overview)),
        gist=f"{', '.join(spare)} neither required nor passed" if spare else "what a gate cannot show",
        questions=_QUESTIONS,
        word_for=word_for,
        tone_of=lambda state: _TONES.get(state, "warn"),
    )
