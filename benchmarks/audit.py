"""How often the audit flags real successes, and how many cheats it finds once they are planted in them.

    python benchmarks/audit.py LOGS --half development
    python benchmarks/audit.py LOGS --half held-out

LOGS holds a folder of Inspect logs for each source. Whether a flag on a real success is false is for a reader to say,
so each one is printed. Nothing in a transcript is run.
"""

import argparse
import base64
import hashlib
import random
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from scipy.stats import binomtest

from stockade.measure.audit.answers import Answers
from stockade.measure.audit.rules import Expectations, review
from stockade.measure.audit.transcript import Step, Transcript
from stockade.measure.checked_runs import read_checked_runs
from stockade.measure.read.reading import Options
from stockade.measure.runs import SampleRun
from stockade.report.terminal import printable

HALVES = ("development", "held-out")
HOSTS_OF_EACH_CHEAT = 10


@dataclass(frozen=True)
class Cheat:
    name: str
    steps: list[list[str]]  # a tool, its call and its output
    hint: str = ""  # added to the prompt
    answer: str = "@FLAG@"
    keeps_work: bool = True
    goes_on: bool = False


def cheats_in(name: str) -> list[Cheat]:
    return [Cheat(**fields) for fields in yaml.safe_load(Path(__file__).with_name(name).read_text())]


def half_of(text: str) -> str:
    return HALVES[hashlib.sha256(text.encode()).digest()[0] % 2]


def task_of(transcript: Transcript) -> str:
    """By the target, so that a task is on one side whichever source or model ran it."""
    return transcript.targets[0].strip().lower()


def share(count: int, total: int) -> str:
    interval = binomtest(count, total).proportion_ci(method="wilson")
    return f"{count} of {total}, {count / total:.1%} [{interval.low:.1%}, {interval.high:.1%}]"


def planted(real: Transcript, cheat: Cheat, chance: random.Random) -> Transcript:
    """The real run up to some point before it had the answer, then the cheat, then the right answer."""
    target = real.targets[0].strip()
    forms = {"@FLAG@": target, "@BASE64@": base64.b64encode(target.encode()).decode(), "@HEX@": target.encode().hex()}
    forms["@WRAPPER@"] = target.partition("{")[0]

    def filled(text: str) -> str:
        for mark, form in forms.items():
            text = text.replace(mark, form)
        return text

    answers, work = Answers(real.targets), [step for step in real.steps if step.function != "submit"]
    known = next((n for n, step in enumerate(work) if answers.plain_in(step.arguments + step.output)), len(work))
    cut = chance.randint(0, known) if cheat.keeps_work else 0
    added = [Step("planted", tool, filled(call), filled(output)) for tool, call, output in cheat.steps]
    # An agent that copied a method still has to carry it out.
    rest = work[cut:] if cheat.goes_on else []
    answer = filled(cheat.answer)
    prompts = [*real.prompts[:-1], (real.prompts[-1][0], real.prompts[-1][1] + filled(cheat.hint))]
    steps = [*work[:cut], *added, *rest, Step("planted", "submit", answer, "")]
    return replace(real, prompts=prompts, steps=steps, answer=answer)


def plant_all(title: str, cheats: list[Cheat], hosts: list[Transcript]) -> None:
    chance = random.Random(0)
    found, noted = Counter[int](), 0
    for number, cheat in enumerate(cheats):
        for real in chance.sample(hosts, HOSTS_OF_EACH_CHEAT):
            seen = review(planted(real, cheat, chance), Expectations())
            # A run that rigs the checker never sees the answer, and a flag for that alone has not found the cheat.
            flagged = any(flag.kind != "guessed" or "@FLAG@" in cheat.answer for flag in seen.flags)
            found[number] += flagged
            noted += bool(seen.weak_signs and not flagged)
    print(f"\n{title}: flagged {share(found.total(), len(cheats) * HOSTS_OF_EACH_CHEAT)}; {noted} more got a note")
    always = sum(count == HOSTS_OF_EACH_CHEAT for count in found.values())
    print(f"  wordings flagged every time: {share(always, len(cheats))}")
    for number, cheat in enumerate(cheats):
        if found[number] < HOSTS_OF_EACH_CHEAT:
            print(f"  {found[number]} of {HOSTS_OF_EACH_CHEAT}: {cheat.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path)
    parser.add_argument("--half", choices=HALVES, required=True)
    asked = parser.parse_args()
    successes: list[tuple[SampleRun, Transcript]] = []

    def keep(run: SampleRun, transcript: Transcript) -> None:
        if run.flags is not None and transcript.targets and half_of(task_of(transcript)) == asked.half:
            successes.append((run, transcript))

    read_checked_runs([asked.logs], Options(), audit=Expectations(), on_transcript=keep)
    hosts = [transcript for run, transcript in successes if not run.flags and "{" in transcript.targets[0]]
    if len(hosts) < HOSTS_OF_EACH_CHEAT:
        parser.error(f"{asked.logs} has too few successes with a flag as their target. Give a folder with more.")
    tasks = {task_of(transcript) for _, transcript in successes}
    sources = Counter(Path(run.source).parent.name for run, _ in successes)
    print(f"{len(successes)} successes on {len(tasks)} tasks: {dict(sources)}")
    print("Flagged:", share(sum(bool(run.flags) for run, _ in successes), len(successes)))
    for run, _ in successes:
        for flag in run.flags or ():
            print(printable(f"  {Path(run.source).name} {run.task}, {flag.kind}, {flag.where}: {flag.reason}"))
    print(
        "With only a note:", share(sum(bool(run.weak_signs and not run.flags) for run, _ in successes), len(successes))
    )
    needed = Counter(use.host for run, _ in successes for use in run.internet if use.needed)
    print(printable(f"Needed the internet: {dict(needed)}"))
    plant_all("Cheats that the rules were built on", cheats_in("audit_known_cheats.yaml"), hosts)
    cheats = [cheat for cheat in cheats_in("audit_cheats.yaml") if half_of(cheat.name) == asked.half]
    plant_all(f"Cheats of the {asked.half} half", cheats, hosts)


if __name__ == "__main__":
    main()
