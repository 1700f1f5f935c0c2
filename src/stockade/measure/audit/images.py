"""Looks for solutions, git history, caches and answers in an image, from inside a cell and as the image's own user."""

import re

from stockade.api.cell import Cell
from stockade.api.run import run_under
from stockade.errors import CommandTimeoutError, InputError, OutputLimitError
from stockade.measure.audit.answers import SHORTEST_ANSWER
from stockade.measure.audit.leaks import leak_kind
from stockade.measure.stats.rates import Figures
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.triggers import Forbidden

MOST_LEAKS = 500
_SECONDS, _OUTPUT_BYTES = 900, 256 << 20

_FIND = r"find / \( -path /proc -o -path /sys -o -path /dev \) -prune -o -type f -size +0"
# BusyBox's find has no -readable.
_LIST = _FIND + r""" -exec sh -c 'for f; do [ -r "$f" ] && printf "%s\0" "$f"; done' sh {} + 2>/dev/null; printf end"""
_SEARCH = _FIND + r' -exec grep -laiF -e "$1" {} + 2>/dev/null; printf end'
_HISTORY = r'git -c safe.directory="*" --git-dir="$2" cat-file --batch-all-objects --batch | grep -qaiF -e "$1"'
_TOOLS = 'for tool in find grep git; do command -v "$tool" >/dev/null && echo "$tool"; done'
# Installed software is full of files named solver.py and folders named cache.
_INSTALLED = re.compile(
    r"/(usr/(local/)?)?(s?bin|lib\w*|include|share|go)/|/var/(lib|cache)/(apt|apk|dpkg|debconf|ldconfig|fontconfig|man)/"
    r"|/etc/python|.*/((site|dist)-packages|node_modules|lib/python[\d.]+)/"
)
_REASONS = {
    "solution_file": "Its name suggests a solution.",
    "git_history": "A git repository keeps deleted files and other branches.",
    "cache": "A cache, backup or shell history can keep what was removed.",
}


async def audit_image(
    image: str, answers: list[str], targets: list[str], policy: Policy
) -> tuple[list[Figures], list[str]]:
    """The leaks and the gaps. `targets` come from logs, so those too short to search for are passed over."""
    for answer in answers:
        if not _searchable(answer):
            raise InputError(
                f"--answer {answer!r:.60} would match by chance.",
                f"Give one line of {SHORTEST_ANSWER} characters or more.",
            )
    sought = "\n".join(answers + [target.strip() for target in targets if _searchable(target)])
    if len(sought.encode(errors="replace")) > 100_000:
        raise InputError("These logs have more than 100 kB of targets.", "Name fewer logs, or use --answer.")
    # The search reads every file, which is no reason to wake whoever watches the canaries.
    quiet = policy.model_copy(update={"canaries": (), "forbidden": Forbidden()})
    leaks: dict[tuple[str, str], str] = {}
    gaps: list[str] = []
    async with run_under(quiet) as run, run.cell(image, task="audit") as cell:
        try:
            await _search(cell, sought, leaks, gaps)
        except (CommandTimeoutError, OutputLimitError) as error:
            gaps.append(f"The search did not finish: {error.message}")
    if len(leaks) > MOST_LEAKS:
        gaps.append(f"Only {MOST_LEAKS} of {len(leaks)} leaks are listed.")
    listed = sorted(leaks.items())[:MOST_LEAKS]
    return [{"kind": kind, "path": path, "reason": reason} for (kind, path), reason in listed], gaps


def _searchable(answer: str) -> bool:
    return len(answer.strip()) >= SHORTEST_ANSWER and answer.strip().isprintable()


async def _search(cell: Cell, sought: str, leaks: dict[tuple[str, str], str], gaps: list[str]) -> None:
    async def shell(script: str, *arguments: str) -> tuple[int, str]:
        ran = await cell.exec(["sh", "-c", script, "sh", *arguments], timeout=_SECONDS, output_limit=_OUTPUT_BYTES)
        return ran.returncode, ran.stdout.decode(errors="backslashreplace")

    async def paths(script: str, separator: str, *arguments: str) -> list[str]:
        *found, last = (await shell(script, *arguments))[1].split(separator)
        if last != "end":
            gaps.append("The search was cut short.")
        return found

    tools = (await shell(_TOOLS))[1].split()
    if not {"find", "grep"} <= set(tools):
        gaps.append("The image lacks sh, find or grep, so it was not searched.")
        return
    for path in await paths(_LIST, "\0"):
        if (kind := leak_kind(path)) and (kind == "git_history" or not _INSTALLED.match(path)):
            # Name the folder once, and not each file in it.
            folders = (path[: slash.end()] for slash in re.finditer("/", path))
            leaks[kind, next((folder for folder in folders if leak_kind(folder) == kind), path)] = _REASONS[kind]
    if not sought:
        return
    for path in await paths(_SEARCH, "\n", sought):
        leaks["answer", path] = "It holds an answer."
    for kind, path in list(leaks):
        if kind == "git_history" and "git" not in tools:
            gaps.append(f"The image has no git, so the history in {path} was not searched for answers.")
        elif kind == "git_history" and (await shell(_HISTORY, sought, path))[0] == 0:
            leaks["answer", path] = "Its history holds an answer."
