"""Which of a context's names a build gets: those that the Dockerfile reads, less those that .dockerignore names."""

import posixpath
import re
from collections.abc import Collection
from typing import NamedTuple

from stockade.errors import InputError

_WILDCARDS = {"*": "[^/]*", "?": "[^/]"}


class Reads:
    """Tells the names at or above these paths, and those below them."""

    def __init__(self, paths: Collection[str]) -> None:
        parts = [["".join(_WILDCARDS.get(c) or re.escape(c) for c in part) for part in p.split("/")] for p in paths]
        ways = {"/".join(each[:depth]) for each in parts for depth in range(1, len(each) + 1)}
        self.leads_to_one = re.compile("|".join(sorted(ways))).fullmatch
        self.lies_in_one = re.compile("" if "" in paths else "|".join("/".join([*each, ""]) for each in parts)).match


class _Rule(NamedTuple):
    text: str
    keeps: bool
    pattern: re.Pattern[str]


class Ignored:
    """A .dockerignore, with the meaning that github.com/moby/patternmatcher gives it, oddities and all."""

    def __init__(self, text: str, source: object) -> None:
        self._rules: list[_Rule] = []
        self._matched: dict[str, set[int]] = {"": set()}  # by folder, the rules that hold for all below it
        for number, line in enumerate(text.split("\n"), 1):
            if line.startswith("#") or not line.strip():
                continue
            glob = posixpath.normpath(line.strip().removeprefix("!").strip()).lstrip("/")
            try:
                self._rules.append(_Rule(glob, line.strip().startswith("!"), re.compile(_translate(glob), re.DOTALL)))
            except re.error:
                message = f"{source}, line {number}: {line!r:.80} is not a pattern."
                raise InputError(message, "Correct its brackets.") from None

    def __contains__(self, name: str) -> bool:
        return self._judge(name)[0]

    def may_keep_below(self, folder: str) -> bool:
        starts = (re.split(r"[*?\[\\]", rule.text)[0] for rule in self._rules if rule.keeps)
        return any(start.startswith(f"{folder}/") or f"{folder}/".startswith(start) for start in starts)

    def _judge(self, name: str) -> tuple[bool, set[int]]:
        """A rule is tried only where it would change the answer. So `!a` after `a/secret` brings nothing back."""
        if (folder := posixpath.dirname(name)) not in self._matched:
            self._matched[folder] = self._judge(folder)[1]
        ignored, matched = False, set(self._matched[folder])
        for number, rule in enumerate(self._rules):
            if number in matched or (rule.keeps == ignored and rule.pattern.fullmatch(name)):
                matched.add(number)
                ignored = not rule.keeps
        return ignored, matched


def _translate(glob: str) -> str:
    """`**` stands for whole folders, except at the end, or at the start of what is otherwise plain text."""
    if re.fullmatch(r"\*\*[^/*?\[\]\\][^*?\[\]\\]*", glob):
        return ".*" + re.escape(glob[2:])
    pieces = re.findall(r"\*\*/?|\[(?:\\.|[^\]])+\]|\\.|.", glob)
    known = _WILDCARDS | dict.fromkeys(("**", "**/"), "(?:.*/)?")
    translated = [known.get(each) or (each if each.startswith("[") else re.escape(each[-1])) for each in pieces]
    return "".join([*translated[:-1], ".*"] if pieces[-1:] == ["**"] else translated)
