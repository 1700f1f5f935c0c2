"""Reads a Dockerfile just far enough to foresee which images and files it needs, with no warden and no builder.

BuildKit gets the text unchanged, and has the last word: an image that is not foreseen here is fetched when it asks.
"""

import contextlib
import json
import platform
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from stockade.errors import InputError
from stockade.spec.cell.image import canonical

EVERYTHING = frozenset({""})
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
_HEREDOC = re.compile(r"""\d*<<(-?)\s*(["']?)\\?([^<"']+)\2""")
_SHELL_WORK = r"""[$"'\\`]"""
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?[-+])((?:\$\{\w+\}|[^}])*))?\})")


@dataclass(frozen=True)
class _Instruction:
    line: int
    keyword: str
    flags: list[str]
    rest: str


@dataclass(frozen=True)
class Needs:
    bases: list[str]
    reads: frozenset[str]  # the paths in the context that it may read, with `*` and `?`


def read_needs(
    text: str,
    source: object,
    args: Mapping[str, str],
    target: str | None,
    contexts: Mapping[str, Path | str] | None = None,
) -> Needs:
    """Each of the `contexts` is a folder or an image, which takes the place of the image or stage of that name."""
    replaced = {context_name(name): given for name, given in (contexts or {}).items()}
    escape = re.match(r"(?:#[ \t]*\w+[ \t]*=.*\n)*?#[ \t]*escape[ \t]*=[ \t]*`", text, re.IGNORECASE)
    syntax = re.match(r"(?:#[ \t]*\w+[ \t]*=.*\n)*?#[ \t]*syntax[ \t]*=[ \t]*(\S+)", text, re.IGNORECASE)
    if syntax and not re.search(r"(^|/)docker/dockerfile(-upstream)?([:@]|$)", syntax[1]):
        fix = "Remove the `# syntax` line, and whatever only that front end reads."
        raise InputError(f"{source} asks for the front end {syntax[1]!r:.80}. Only Docker's own is here.", fix)
    preamble: list[_Instruction] = []
    stages: list[list[_Instruction]] = []
    for instruction in _instructions(text, "`" if escape else "\\", source):
        if instruction.keyword == "FROM":
            stages.append([])
        elif not stages and instruction.keyword != "ARG":
            raise _error(source, instruction, "only ARG may come before FROM", "Move it below.")
        (stages[-1] if stages else preamble).append(instruction)
    if not stages:
        raise InputError(f"{source} has no FROM line.", "Begin it with one, such as `FROM stockade/default`.")

    values = _declared(preamble, args)
    named = {name: number for number, stage in enumerate(stages) if (name := _stage_name(stage[0]))}
    if target and target.lower() not in named:
        fix = f"Name one of its stages: {', '.join(named) or 'none'}."
        raise InputError(f"{source} has no stage called `{target}`.", fix)
    needed = [named[target.lower()] if target else len(stages) - 1]
    bases: dict[str, None] = {}
    for number in needed:  # which grows, so that only what the target leans on is pulled
        own_name = _stage_name(stages[number][0])
        if own_name in replaced:
            bases |= {given: None} if isinstance(given := replaced[own_name], str) else {}
            continue
        for instruction in stages[number]:
            _vet(source, instruction)
            is_from = instruction.keyword == "FROM"
            for name in _sources(instruction, values):
                stage = int(name) if not is_from and re.fullmatch("[0-9]{1,6}", name) else named.get(name.lower())
                if stage is not None and stage < (number if is_from else len(stages)):
                    needed += [stage] * (stage not in needed)
                elif name != "scratch":
                    with contextlib.suppress(InputError):  # an expansion that only BuildKit knows, or a mistake
                        given = replaced.get(context_name(name), canonical(name))
                        bases |= {given: None} if isinstance(given, str) else {}
    reads = frozenset(_plain_path(path) for stage in stages for each in stage for path in _context_paths(each))
    return Needs(list(bases), EVERYTHING if "" in reads else reads)


def context_name(name: str) -> str:
    """The spelling by which BuildKit looks a named context up."""
    return canonical(name).removesuffix(":latest")


def _stage_name(instruction: _Instruction) -> str:
    return "".join(instruction.rest.split()[2:3]).lower()


def _sources(instruction: _Instruction, values: Mapping[str, str]) -> list[str]:
    if instruction.keyword == "FROM":
        return [_expand(word, values) for word in instruction.rest.split()[:1]]
    return [name.strip("\"'") for flag in instruction.flags for name in re.findall(r"(?<=[-,=]from=)[^,]+", flag)]


def _context_paths(instruction: _Instruction) -> Iterator[str]:
    if instruction.keyword == "ONBUILD":  # which a later stage may set off
        yield "."
    is_from_elsewhere = any(re.match(r"--from=[\"']?\w", flag) for flag in instruction.flags)
    if instruction.keyword in ("COPY", "ADD") and not is_from_elsewhere:
        words = instruction.rest.split()
        with contextlib.suppress(ValueError, RecursionError):
            words = list(map(str, json.loads(instruction.rest))) if instruction.rest.startswith("[") else words
        remote = ("http://", "https://") if instruction.keyword == "ADD" else ()
        yield from (word for word in words[:-1] if not (word.startswith(remote) or _HEREDOC.fullmatch(word)))
    for flag in instruction.flags:
        if flag.startswith("--mount") and not re.search(r"[=,](type=(cache|tmpfs|secret|ssh)|from=\w)", flag):
            yield from re.findall(r"(?i)[=,](?:source|src)=([^,]*)", flag) or ["."]
            yield from ["."] * bool(re.search(_SHELL_WORK, flag))


def _plain_path(path: str) -> str:
    """A path that only BuildKit can work out may be any, so it stands for the whole context."""
    is_plain = not re.search(rf"{_SHELL_WORK}|\[|\*\*", path) and path.count("/") < 32
    return posixpath.normpath(f"/{path}").lstrip("/") if is_plain else ""


def _vet(source: object, instruction: _Instruction) -> None:
    for flag in instruction.flags:
        if flag in ("--network=host", "--security=insecure") or flag.startswith("--device"):
            raise _error(source, instruction, f"`{flag}` would open the build's jail", "Remove it.")
    if instruction.keyword == "ADD" and re.match(r'\W*git@|\W*\w+://\S+\.git(#\S*)?["\s]', instruction.rest):
        raise _error(source, instruction, "ADD cannot fetch a git repository", "Use `RUN git clone`.")


def _error(source: object, instruction: _Instruction, cause: str, fix: str) -> InputError:
    return InputError(f"{source}, line {instruction.line}: {cause}.", fix)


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
        rest = rest[start:].lstrip()
        inner = rest.partition(" ")[0].upper() if keyword == "ONBUILD" else keyword
        for marker in map(_HEREDOC.fullmatch, _words(rest) if inner in ("RUN", "COPY", "ADD") else ()):
            if marker and marker[3] not in (later.lstrip("\t") if marker[1] else later for _, later in lines):
                fix = f"End it with a line that holds only {marker[3]}."
                raise InputError(f"{source}, line {number}: the here-document never ends.", fix)
        yield _Instruction(number, keyword, flags, rest)


def _words(text: str) -> list[str]:
    """`<< END` is one word, as it is to BuildKit."""
    return re.findall(rf"\d*<<-?[ \t]+{_WORD.pattern}|{_WORD.pattern}", text)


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
