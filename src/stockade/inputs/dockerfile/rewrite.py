"""Reads a Dockerfile just far enough to know which images it needs, and points it at the stored ones.

buildah does the building. Here-documents are rewritten too, since the buildah of Debian 12 predates them.
"""

import json
import platform
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from stockade.errors import InputError
from stockade.spec.cell.image import canonical

HEREDOC_FOLDER = ".stockade-heredocs"
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_PLATFORM = {
    f"{side}{name}": value
    for side in ("TARGET", "BUILD")
    for name, value in (("OS", "linux"), ("ARCH", _ARCHITECTURE), ("PLATFORM", f"linux/{_ARCHITECTURE}"))
}
_INSTRUCTIONS = {
    "ADD", "ARG", "CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "FROM", "HEALTHCHECK", "LABEL", "MAINTAINER", "ONBUILD",
    "RUN", "SHELL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR",
}  # fmt: skip
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|\S)+""")
_HEREDOC = re.compile(r"""\d*<<(-?)(["']?)([^<"']+)\2""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?[-+])((?:\$\{\w+\}|[^}])*))?\})")


@dataclass(frozen=True)
class _Heredoc:
    word: str
    name: str
    lines: list[str]
    strips_tabs: bool
    quoted: bool

    @property
    def text(self) -> str:
        return "".join((line.lstrip("\t") if self.strips_tabs else line) + "\n" for line in self.lines)


@dataclass
class _Instruction:
    line: int
    keyword: str
    flags: list[str]
    rest: str
    heredocs: list[_Heredoc]


@dataclass
class Recipe:
    text: str = ""  # in which `localhost/base-N` stands for bases[N]
    bases: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # to add to the context


def read_recipe(text: str, source: object, args: Mapping[str, str], target: str | None) -> Recipe:
    escape = re.match(r"(?:#[ \t]*\w+[ \t]*=.*\n)*?#[ \t]*escape[ \t]*=[ \t]*`", text, re.IGNORECASE)
    preamble: list[_Instruction] = []
    stages: list[list[_Instruction]] = []
    for instruction in _instructions(text, "`" if escape else "\\", source):
        if instruction.keyword == "FROM":
            stages.append([])
        elif not stages and instruction.keyword != "ARG":
            raise InputError(f"{source}, line {instruction.line}: only ARG may come before FROM.", "Move it below.")
        (stages[-1] if stages else preamble).append(instruction)
    if not stages:
        raise InputError(f"{source} has no FROM line.", "Begin it with one, such as `FROM stockade/default`.")

    rewriter = _Rewriter(source, stages, _declared(preamble, args))
    wanted = rewriter.stage_named(target.lower(), len(stages)) if target else len(stages) - 1
    if wanted is None:
        names = ", ".join(name for name in rewriter.names if name) or "none"
        raise InputError(f"{source} has no stage called `{target}`.", f"Name one of its stages: {names}.")
    # A stage leans only on earlier ones, so going backwards finds all that is needed, and nothing else is pulled.
    rewriter.needed.add(wanted)
    written = [rewriter.stage(n) if n in rewriter.needed else ["FROM scratch"] for n in range(wanted, -1, -1)]
    lines = ["# escape=`"] * bool(escape) + [f"ARG {instruction.rest}" for instruction in preamble]
    rewriter.recipe.text = "\n".join([*lines, *(line for stage in reversed(written) for line in stage), ""])
    return rewriter.recipe


def _instructions(text: str, escape: str, source: object) -> Iterator[_Instruction]:
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if _is_blank(line):
            continue
        pieces = []
        while line.rstrip(" \t").endswith(escape):
            pieces.append(line.rstrip(" \t")[:-1])
            line = next((later for _, later in lines if not _is_blank(later)), "")
        keyword, *words = "".join([*pieces, line]).split(None, 1) or [escape]
        if keyword.upper() not in _INSTRUCTIONS:
            fix = "Correct it, or end the line before it with a backslash."
            raise InputError(f"{source}, line {number}: {keyword!r:.40} is not a Dockerfile instruction.", fix)
        keyword, rest = keyword.upper(), "".join(words).strip()
        flags, start = [], 0
        for word in _WORD.finditer(rest):
            if not word[0].startswith("--"):
                break
            flags.append(word[0])
            start = word.end()
        rest, heredocs = rest[start:].lstrip(), []
        for marker in map(_HEREDOC.fullmatch, _WORD.findall(rest) if keyword in ("RUN", "COPY", "ADD") else ()):
            if marker:
                body: list[str] = []
                for _, later in lines:
                    if (later.lstrip("\t") if marker[1] else later) == marker[3]:
                        break
                    body.append(later)
                else:
                    fix = f"End it with a line that holds only {marker[3]}."
                    raise InputError(f"{source}, line {number}: the here-document never ends.", fix)
                heredocs.append(_Heredoc(marker[0], marker[3], body, bool(marker[1]), bool(marker[2])))
        yield _Instruction(number, keyword, flags, rest, heredocs)


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _declared(preamble: list[_Instruction], args: Mapping[str, str]) -> dict[str, str]:
    values = dict(_PLATFORM)
    for instruction in preamble:
        for name, has_default, default in (word.partition("=") for word in _WORD.findall(instruction.rest)):
            if name in args or has_default:
                values[name] = args[name] if name in args else _expand(default, values)
    return values


def _expand(word: str, values: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        found = values.get(match[1] or match[2])
        if not match[3]:
            return found or ""
        is_set = bool(found) if ":" in match[3] else found is not None
        if match[3].endswith("-"):
            return (found or "") if is_set else _expand(match[4], values)
        return _expand(match[4], values) if is_set else ""

    return _VARIABLE.sub(value, re.sub("[\"']", "", word))


class _Rewriter:
    def __init__(self, source: object, stages: list[list[_Instruction]], values: dict[str, str]) -> None:
        self._source, self._stages, self._values = source, stages, values
        self.recipe = Recipe()
        self.needed: set[int] = set()
        self.names = [self._from(stage[0])[1] for stage in stages]
        self._first = {name: number for number, name in reversed(list(enumerate(self.names))) if name}
        self._shells: list[list[str]] = []  # with which each stage starts, then ends
        self._final_shells: list[list[str]] = []
        for number, stage in enumerate(stages):
            parent = self.stage_named(self._from(stage[0])[0].lower(), number)
            shell = ["/bin/sh", "-c"] if parent is None else self._final_shells[parent]
            self._shells.append(shell)
            for instruction in stage:
                shell = self._shell(instruction) or shell
            self._final_shells.append(shell)

    def stage_named(self, name: str, before: int) -> int | None:
        number = self._first.get(name)
        return number if number is not None and number < before else None

    def stage(self, number: int) -> list[str]:
        first, *others = self._stages[number]
        image, name = self._from(first)
        for flag in first.flags:
            wanted = _expand(flag.removeprefix("--platform="), self._values)
            if wanted and wanted.split("/")[:2] != ["linux", _ARCHITECTURE]:
                raise self._error(first, f"`{flag}` cannot be built on this linux/{_ARCHITECTURE} host", "Remove it.")
        lines = [f"FROM {self._image(image, number, first)}" + (f" AS {name}" if name else "")]
        shell = self._shells[number]
        for instruction in others:
            shell = self._shell(instruction) or shell
            flags = [self._flag(flag, number, instruction) for flag in instruction.flags]
            rest = instruction.rest
            if instruction.heredocs:
                rest = _script(instruction, shell) if instruction.keyword == "RUN" else self._files(instruction)
            elif instruction.keyword == "ADD" and re.match(r'\W*git@|\W*\w+://\S+\.git(#\S*)?["\s]', rest):
                raise self._error(instruction, "ADD cannot fetch a git repository", "Use `RUN git clone`.")
            lines.append(" ".join(filter(None, [instruction.keyword, *flags, rest])))
        return lines

    def _from(self, instruction: _Instruction) -> tuple[str, str]:
        words = instruction.rest.split()
        if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
            raise self._error(instruction, "FROM is not followed by one image", "Write `FROM IMAGE [AS NAME]`.")
        return _expand(words[0], self._values), "".join(words[2:]).lower()

    def _shell(self, instruction: _Instruction) -> list[str] | None:
        if instruction.keyword != "SHELL":
            return None
        try:
            return [str(word) for word in json.loads(instruction.rest)]
        except (ValueError, TypeError, RecursionError):
            raise self._error(instruction, "SHELL takes a JSON list", 'Write `SHELL ["/bin/bash", "-c"]`.') from None

    def _image(self, name: str, stage: int, instruction: _Instruction) -> str:
        by_number = instruction.keyword != "FROM" and re.fullmatch("[0-9]{1,6}", name) and int(name) < stage
        if (earlier := int(name) if by_number else self.stage_named(name.lower(), stage)) is not None:
            self.needed.add(earlier)
            return name.lower()
        if name == "scratch":
            return name
        if instruction.keyword != "FROM" and name.lower() in self._first:
            raise self._error(instruction, f"the stage `{name}` is used before it is made", "Move that stage up.")
        try:
            name = canonical(name)
        except InputError as error:
            fix = f"{error.fix} Give each ARG in it a value."
            raise self._error(instruction, error.message.rstrip("."), fix) from None
        if name not in self.recipe.bases:
            self.recipe.bases.append(name)
        return f"localhost/base-{self.recipe.bases.index(name)}"

    def _flag(self, flag: str, stage: int, instruction: _Instruction) -> str:
        name, _, value = flag.partition("=")
        if name == "--link" or flag in ("--network=default", "--security=sandbox"):
            return ""  # the first only tunes BuildKit's cache, and the others are what happens anyway
        if flag in ("--network=host", "--security=insecure") or name == "--device":
            raise self._error(instruction, f"`{flag}` would open the build's jail", "Remove it.")
        if name == "--mount" and re.search(r"\btype=(secret|ssh)\b", value):
            fix = "Fetch what needs them beforehand, and COPY it."
            raise self._error(instruction, "a build is given no secrets or SSH agent", fix)
        if name not in ("--from", "--mount"):
            return flag
        return re.sub(
            r"(?<=[-,=]from=)[^,]+",
            lambda found: self._image(_expand(found[0], self._values), stage, instruction),
            flag,
        )

    def _files(self, instruction: _Instruction) -> str:
        words = _WORD.findall(instruction.rest)
        for heredoc in instruction.heredocs:
            if not heredoc.quoted and re.search(r"[$\\]", heredoc.text):
                fix = f'Write <<"{heredoc.name}" to copy it as it is, or use `RUN cat <<{heredoc.name} >FILE`.'
                raise self._error(
                    instruction, f"variables in a {instruction.keyword} here-document are not expanded", fix
                )
            path = f"{HEREDOC_FOLDER}/{len(self.recipe.files)}/{heredoc.name.replace('/', '_')}"
            self.recipe.files[path] = heredoc.text.encode()
            words[words.index(heredoc.word)] = path
        return " ".join(words)

    def _error(self, instruction: _Instruction, cause: str, fix: str) -> InputError:
        return InputError(f"{self._source}, line {instruction.line}: {cause}.", fix)


def _script(instruction: _Instruction, shell: list[str]) -> str:
    """A RUN with here-documents, in the JSON form, which can hold line feeds."""
    first = instruction.heredocs[0]
    if instruction.rest != first.word:
        bodies = (line for heredoc in instruction.heredocs for line in [*heredoc.lines, heredoc.name])
        command = [*shell, "\n".join([instruction.rest, *bodies])]
    elif first.text.startswith("#!"):
        runner = 'f=/dev/shm/script; printf %s "$1" >$f; exec $(head -n 1 $f | cut -c 3-) $f'
        command = ["/bin/sh", "-c", runner, "sh", first.text]
    else:
        command = [*shell, first.text]
    return json.dumps(command, ensure_ascii=False)
