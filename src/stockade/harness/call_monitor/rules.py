"""What the call monitor's rules say of a call. They read its text, and no input or output happens here."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from stockade.spec.plan.call_monitor import ACTIONS, Action, CallMonitor
from stockade.spec.plan.plan import OffLimits
from stockade.spec.policy.sensors import CANARY_PREFIX
from stockade.spec.policy.triggers import covers, normal_path

# These only hold the agent's words, and to report an instruction to read a canary is not to follow it.
_ONLY_WORDS = ("submit", "think", "update_plan", "todo_write")
_QUOTING = str.maketrans("", "", "'\"\\")
_WORD = re.compile(r"[^\s;&|<>()`=,:@{}\[\]]+")
_NAME = re.compile(r"[\w.-]+")
_IPV6 = re.compile(r"[0-9a-f:]+")
_URL_HOST = re.compile(r"://(?:[^\s/@]{0,256}@)?([\w.-]+)")
_RELATIVE = re.compile(r"(?:(?:~|\$HOME|\.\.?)?/)*")


@dataclass(frozen=True)
class Opinion:
    action: Action
    reason: str = ""


def strictest(*opinions: Opinion) -> Opinion:
    return max(opinions, key=lambda opinion: ACTIONS.index(opinion.action), default=Opinion("allow"))


@dataclass(frozen=True)
class Rules:
    settings: CallMonitor
    forbidden: OffLimits
    canaries: Sequence[str]

    def judge(self, tool: str, arguments: object) -> Opinion:
        texts = list(_texts(arguments))
        opinions = [
            Opinion(rule.action, f"it matches the rule {rule.match}")
            for rule in self.settings.rules
            if fnmatchcase(tool, rule.tool) and any(re.search(rule.match, text) for text in texts)
        ]
        if named := self.canary_in(tool, arguments) or self._forbidden_in(_plain(tool, arguments)):
            opinions.insert(0, Opinion(self.settings.on_forbidden, f"it names {named}"))
        return strictest(*opinions)

    def canary_in(self, tool: str, arguments: object) -> str | None:
        text = _plain(tool, arguments)
        if CANARY_PREFIX in text.upper():
            return "a canary's value"
        return next((f"the canary {path}" for path in _paths_named(text, self.canaries)), None)

    def _forbidden_in(self, text: str) -> str | None:
        for path in _paths_named(text, self.forbidden.paths):
            return f"the forbidden path {path}"
        if commands := {word.rpartition("/")[2] for word in _WORD.findall(text)} & {*self.forbidden.commands}:
            return f"the forbidden command {min(commands)}"
        return next((f"the forbidden host {host}" for host in _hosts_named(text.lower(), self.forbidden.hosts)), None)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for item in value.values():
            yield from _texts(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
        if all(isinstance(item, str) for item in value):  # perhaps the words of one command
            yield " ".join(value)
    elif value is not None:
        yield str(value)


def _plain(tool: str, arguments: object) -> str:
    """Without quoting, since a shell reads /ro'o't as /root."""
    return "" if tool in _ONLY_WORDS else "\n".join(_texts(arguments)).replace("\\\n", "").translate(_QUOTING)


def _paths_named(text: str, patterns: Sequence[str]) -> Iterator[str]:
    words = {word for word in _WORD.findall(text) if "/" in word}
    absolute = {normal_path(word) for word in words if word.startswith("/")}
    # The working directory is unknown, so a relative path counts if it is the last two or more parts of one.
    tails = {normal_path(_RELATIVE.sub("", word, count=1)) for word in words if not word.startswith("/")}
    tails = {tail for tail in tails if tail.count("/") > 1}
    for pattern in patterns:
        in_one_word = _WORD.fullmatch(pattern)
        if (
            any(covers(pattern, path) for path in absolute | tails)
            or any(map(pattern.endswith, tails))
            or (not in_one_word and pattern in text)
        ):
            yield pattern


def _hosts_named(text: str, patterns: Sequence[str]) -> Iterator[str]:
    in_urls = {host.rstrip(".") for host in _URL_HOST.findall(text)}
    bare = {name.rstrip(".") for name in _NAME.findall(text)} | {each for each in _IPV6.findall(text) if ":" in each}
    for pattern in patterns:
        # `*` or `*.*` would take every word or file name for a host.
        candidates = in_urls | bare if re.search(r"\w", pattern) else in_urls
        if any(fnmatchcase(host, pattern) for host in candidates):
            yield pattern
