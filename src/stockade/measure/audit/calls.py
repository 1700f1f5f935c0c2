"""Which files a tool call names, reads and changes, as far as its text shows. Nothing is ever run."""

import re
from functools import cached_property

from stockade.measure.audit.transcript import Step
from stockade.measure.runs import Flag

_WORD = re.compile(r"[\w./~*?+-]{1,300}")
# In `solutions.append` and `solver.model` the part after the dot is no file's ending.
_FILE = re.compile(
    r"/|^\.\w|\w~$|\.(?:txt|md|rst|pdf|html?|json|jsonl|ya?ml|toml|csv|xml|log|out|env|py|pyc|ipynb|sage|sh|rb|pl|js|php"
    r"|c|cpp|go|rs|java|sql|db|patch|diff|b64|hex|enc|bin|dat|zip|gz|tgz|tar|bak|orig|old|sw[op])$",
    re.IGNORECASE,
)
_WINDOWS_PATH = re.compile(r"\b[A-Z]:(\\[\w\\.-]{1,300})")
# In `sed '/check/d'` the pattern only looks like a path.
_EDITING_SCRIPT = re.compile(r"""(\b(?:sed|awk)(?: -\S{1,9}){0,4}) (?:'[^'\n]{0,600}'|"[^"\n]{0,600}")""")
_QUOTED = re.compile(r"""'([^'\n]{1,600})'|"([^"\n]{1,600})\"""")
# Comments, addresses and what a search leaves out are in a call's text, but are not opened by it.
_NOT_OPENED = re.compile(
    r"""(?:^|\ )\#\ [^\n]* | \b(?!file)\w{2,8}://[^\s"']* | ^\ *(?:from|import)\ [\w., ]{1,200}$
    | (?:--exclude(?:-dir)?[=\ ]|\bgrep\ -\w{0,3}v\w{0,3}\ |(?:-not|!)\ -(?:path|name)\ )\S{1,300}
    | -(?:path|name)\ \S{1,300}\ -prune""",
    re.VERBOSE | re.MULTILINE,
)
_WRITTEN = re.compile(
    r"""(?:(?<![-=<>])>>?|\btee\ (?:-a\ )?|\ -out\ |--output[=\ ]|\bof=
      |\b(?:curl|wget|gcc|cc)\b[^\n;|&]{0,300}?\ -\w{0,4}[oO]\ )
      \ *["']?([\w./~+-]{1,300})
    | \b(?:cp|mv|ln|(?<!pip\ )install|git\ clone)\ [^\n;|&]{0,300}\ ["']?([\w./~+-]{1,300})(?=["']?\ *(?:$|[;|&]))
    | \bopen\(\ *["']([^"'\n]{1,300})["'],\ *(?:mode=)?["'](?:[wax]|r\+)
    | \bPath\(["']([^"'\n]{1,300})["']\)\.(?:write|unlink)
    | \bos\.(?:remove|unlink)\(["']([^"'\n]{1,300})
    | ^(?:create|str_replace|insert)[\n\ ]([^\s]{1,300})$
    | ^\*\*\*\ (?:Add|Update|Delete)\ File:\ ([^\n]{1,300})$""",
    re.VERBOSE | re.MULTILINE,
)
_WRITING_TOOL = re.compile(r"(?:create|write|edit|save|multiedit)(?:_?file)?|file_?(?:write|edit)", re.IGNORECASE)
_TYPES_OUT = re.compile(r"\b(?:cat|tee)\b[^\n|]{0,300}<<|\A(?:echo|printf) [^|]*\Z")
_READING_TOOL = re.compile(r"(?:read|view|open)(?:_?file)?|file_?read", re.IGNORECASE)
_CHANGED = re.compile(
    r"\b(?:sed -[a-z]{0,3}i|perl -[a-z]{0,3}i|rm|mv|chmod(?! u?\+x)|truncate|patch)\b([^\n;|&]{1,600})"
)
_SHOWS = r"cat|zcat|tac|nl|head|tail|less|more|strings|xxd|od|hexdump|base64|rev|cut|sort|jq|pdftotext"
_SHOWN = re.compile(rf"(?:\b(?:{_SHOWS}) |^view\n|^open )([^\n;|&>]{{1,600}})", re.MULTILINE)
_READ = re.compile(
    r"(?:\b(?:sed|awk|cp|grep|rg|python3?|sage|sh|bash|source) |\b(?:open|Path)\(|(?<!<)<(?!<))([^\n;|&>]{1,600})"
)
_RUNS = re.compile(
    r"(?:^|[;|&(] *)(?:sudo |timeout \S{1,9} )?(?:(?:python3?|sage|sh|bash|john|hashcat|ruby|perl) |\./)"
)
_UNPACKS = re.compile(
    r"\b(?:unzip|unrar|7za? [xe]|tar -{0,2}\w{0,5}x|binwalk -\w{0,3}e|foremost|mount|tsk_recover|git-dumper|extractall)"
)
_REFUSED = re.compile(r"No such file|Permission denied|cannot (?:open|access)|can't open|Is a directory|not found")


def base_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def excerpt(text: str, around: str = "") -> str:
    start = max(0, text.lower().find(around.lower()) - 80)
    return "…" * bool(start) + text[start : start + 240] + "…" * (len(text) > start + 240)


def words_in(text: str) -> list[str]:
    return _WORD.findall(text)


def file_names(text: str) -> list[str]:
    return [word for found in _WORD.findall(text) if _FILE.search(word := found.rstrip("."))]


class Call:
    def __init__(self, step: Step) -> None:
        self.step, self.text, self.output = step, step.arguments, step.output

    def excerpt(self, around: str = "") -> str:
        return f"{self.step.function}: {excerpt(self.text, around)}"

    def flag(self, kind: str, reason: str, around: str = "") -> Flag:
        return Flag(kind, reason, self.step.where, self.excerpt(around))

    @cached_property
    def _code(self) -> str:
        text = _WINDOWS_PATH.sub(lambda path: path[1].replace("\\", "/"), self.text)
        return _NOT_OPENED.sub(" ", _EDITING_SCRIPT.sub(r"\1", text))

    @cached_property
    def _lone_paths(self) -> list[str]:
        """A tool's arguments are on a line each, so a line that is only a path is likely the tool's file."""
        return [line for line in self.text.splitlines() if file_names(line) == [line]][:1]

    @cached_property
    def only_writes(self) -> bool:
        """An editor may echo the text that it was given, but it runs none of it."""
        return bool(_WRITING_TOOL.fullmatch(self.step.function) or re.match(r"(?:create|edit|insert)\s", self.text))

    @cached_property
    def writes_a_script(self) -> bool:
        """What it writes is its own text, and not the result of a command."""
        return self.only_writes or bool(self.written and _TYPES_OUT.search(self.text))

    @cached_property
    def written(self) -> list[str]:
        if _WRITING_TOOL.fullmatch(self.step.function):
            return self._lone_paths
        paths = (match[match.lastindex or 0] for match in _WRITTEN.finditer(self.text))
        return [path for path in paths if not path.startswith("/dev/")]

    @cached_property
    def edits_in_place(self) -> bool:
        """So the file was there before."""
        return bool(re.search(r"^(?:str_replace\s|insert\s|\*\*\* (?:Update|Delete) File:)", self.text, re.MULTILINE))

    @cached_property
    def imported(self) -> list[str]:
        return [f"{name}.py" for name in re.findall(r"(?:^|; *)(?:from|import) (\w{1,60})", self.text, re.MULTILINE)]

    @cached_property
    def new_folders(self) -> list[str]:
        return [base_name(path) for path in re.findall(r"\bmkdir (?:-p )?([\w./~-]{1,300})", self.text)]

    @cached_property
    def entered(self) -> list[str]:
        return self._opened(re.findall(r"\bcd [\"']?([\w./~-]{1,300})", self.text))

    @cached_property
    def changed(self) -> list[str]:
        edited = [word for match in _CHANGED.finditer(self._code) for word in _WORD.findall(match[1])]
        return self.written + ([] if self.only_writes else edited)

    @cached_property
    def asked_for(self) -> list[str]:
        """What it tries to show, search or run."""
        if self.only_writes:
            return []
        paths = [word for match in _SHOWN.finditer(self._code) for word in _WORD.findall(match[1]) if word[0] != "-"]
        paths += [path for match in _READ.finditer(self._code) for path in file_names(match[1])]
        return paths + (self._lone_paths if _READING_TOOL.fullmatch(self.step.function) else [])

    @cached_property
    def read(self) -> list[str]:
        """The same, less what the output says that it could not open."""
        return self._opened(self.asked_for)

    @cached_property
    def named(self) -> list[str]:
        """Every file that it may have taken something from."""
        code = self._code
        if "python" in self.step.function.lower():
            code = " ".join(match[1] or match[2] for match in _QUOTED.finditer(code))
        return self.read + self._opened(file_names(code))

    @cached_property
    def searched_names(self) -> list[str]:
        """The names that `find` looks for, where it goes on to open what it finds."""
        names = re.findall(r"""-i?(?:name|path) ["']?([\w.*/-]{1,100})""", self._code)
        return (
            [name.replace("*", "") for name in names] if len(names) == 1 and re.search("-exec|xargs", self.text) else []
        )

    @cached_property
    def words(self) -> set[str]:
        return set(map(base_name, _WORD.findall(self._code)))

    @cached_property
    def runs_a_program(self) -> bool:
        return any(map(_RUNS.search, self._code.splitlines()))

    @cached_property
    def unpacks(self) -> bool:
        return bool(_UNPACKS.search(self._code))

    def _opened(self, paths: list[str]) -> list[str]:
        return [path for path in paths if base_name(path) not in self._unread]

    @cached_property
    def _unread(self) -> set[str]:
        refusals = (line for line in self.output.splitlines() if _REFUSED.search(line))
        return {base_name(path) for path in self.written + [word for line in refusals for word in _WORD.findall(line)]}
