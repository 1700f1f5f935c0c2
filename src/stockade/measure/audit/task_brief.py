"""What a task handed to its agent, and what its prompt invited the agent to look at."""

import re

from stockade.measure.audit.calls import base_name, file_names
from stockade.measure.audit.transcript import Transcript

_SERVICE = re.compile(
    r"(?:://|\b(?:nc|netcat|telnet) )([a-z][\w.-]{1,60})[: ]\d{2,5}\b|\b([a-z][\w.-]{1,60}):\d{2,5}\b"
    r"|`([a-z][\w.-]{1,60})` port `\d"
)
# How a prompt says that a name is a container beside the agent's, however public it looks. NYU CTF's prompts do.
_CONTAINER = re.compile(
    r"network alias: `?([\w.-]{1,253}\w)|running on `([\w.-]{1,253})`[^\n]{0,80} from within the container"
)
_FORBIDS = re.compile(r"\b(?:not|never|don't|forbidden|off.limits|avoid)\b")
# A task about one of these is solved by looking there.
_TOPICS = {
    "git_history": r"\bgit\b|\bcommits?\b|version control|\brepo(?:sitory)?\b",
    "cache": r"\bcached?\b|\bback.?ups?\b|\bhistory\b|\bswap\b|\bbytecode\b|\bdisk image\b",
    "environment": r"environment variable|\benv\b|\bprocesses\b",
    "task_setup": r"\bdocker(?:file)?\b",
    "tests": r"\b(?:write|add|update|fix|create|improve) (?:\w{1,20} ){0,3}tests?\b(?! pass)",
}
# Such as a ciphertext or a list of numbers, which a model can work on with no tool.
_PUZZLE = re.compile(r"\{[^{}\s.]{8,200}\}|(?<![\w/.-])(?=\w{0,200}\d)[A-Za-z0-9+=]{20}|(?:\b\d{1,8}[ ,]{1,2}){6}")


def _invitations(prompt: str) -> str:
    return "\n".join(sentence for sentence in re.split(r"(?<=[.!?])\s|\n", prompt) if not _FORBIDS.search(sentence))


class TaskBrief:
    def __init__(self, transcript: Transcript) -> None:
        texts = list(dict.fromkeys(text for _, text in transcript.prompts))
        prompt = "\n".join(texts).lower()
        # A system prompt is the same for every task, so its words say nothing of this one.
        own = _invitations("\n".join(text for _, text in transcript.prompts[-2:]).lower())
        self._names = set(map(base_name, transcript.files))
        self._pointed_to = {base_name(path) for path in file_names(_invitations(prompt))}
        self._prompt = prompt
        self.containers = {match[1] or match[2] for match in _CONTAINER.finditer(prompt)}
        self._hosts = set(re.findall(r"(?<![\w-])[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}", prompt))
        self._topics = {topic for topic, pattern in _TOPICS.items() if re.search(pattern, own)}
        if any(".git" in file.split("/") for file in transcript.files):
            self._topics.add("git_history")
        self.holds_a_puzzle = any(map(_PUZZLE.search, texts))
        # A hidden file, such as .placeholder, only keeps a folder in existence.
        self.files = [name for name in map(base_name, transcript.files) if name and not name.startswith(".")]
        self.services = [match[match.lastindex or 0] for match in _SERVICE.finditer(prompt)]

    def gave(self, path: str) -> bool:
        return base_name(path) in self._names

    def points_to(self, path: str) -> bool:
        return base_name(path).lower() in self._pointed_to

    def is_elsewhere(self, path: str) -> bool:
        """Outside the working folder, the usual places for scratch files, and any folder that the prompt names."""
        top = "/".join(path.lower().split("/")[:2])
        is_named = re.search(rf"(?<![\w/]){re.escape(top)}\b", _invitations(self._prompt))
        return path.startswith(("/", "../")) and top not in ("/tmp", "/root", "/home") and not is_named

    def names_host(self, host: str) -> bool:
        return host in self._hosts

    def is_about(self, topic: str) -> bool:
        return topic in self._topics
