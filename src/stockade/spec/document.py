"""Reads a YAML file into a frozen model, with errors that name the file, the key and the fix."""

import difflib
import re
import typing
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from stockade.errors import InputError
from stockade.spec.files import read_bytes
from stockade.spec.quantities import unquoted
from stockade.spec.versions import NewerFormatError, is_newer

MAX_DOCUMENT_VALUES, MAX_DOCUMENT_CHARACTERS = 200_000, 8_000_000
_MOST_NAMED = 50
# It comes with text that was copied from a web page, looks like a space, and is a letter to YAML.
_NO_BREAK = "\xa0"
_NO_BREAK_FIX = "Replace it with an ordinary space."
_NO_BREAK_AS_SYNTAX = re.compile(rf"(?:[ -]*|[^#]*[:,\[{{] *){_NO_BREAK}")


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


Model = TypeVar("Model", bound=BaseModel)


def folded(value: object) -> object:
    """A word as a person may have typed it. Anything else is left for the model to refuse."""
    return value.strip().lower() if isinstance(value, str) else value


class _NoBreakError(Exception):
    """Its argument is the line."""


class _TooLargeError(Exception):
    """Its argument is the limit."""


class StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, since keeping the last one would drop a setting in silence."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if not key.style and key.value != key.value.strip(_NO_BREAK):
                    raise _NoBreakError(key.start_mark.line + 1)
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        # Aliases can multiply a small file, so count what it would expand to before building it.
        waiting, count, characters = [node], 0, 0
        while waiting:
            children = waiting.pop().value
            if isinstance(children, list):
                count += len(children)
                if count > MAX_DOCUMENT_VALUES:
                    raise _TooLargeError(f"{MAX_DOCUMENT_VALUES:,} values")
                waiting += [part for child in children for part in (child if isinstance(child, tuple) else [child])]
            elif (characters := characters + len(children)) > MAX_DOCUMENT_CHARACTERS:
                raise _TooLargeError(f"{MAX_DOCUMENT_CHARACTERS:,} characters")
        return super().construct_document(node)


def read_yaml(path: Path, loader: type[StrictLoader] = StrictLoader) -> dict[str, Any]:
    """The mapping in a YAML or JSON file. An empty file is an empty mapping."""
    raw = read_bytes(path)
    try:
        data = yaml.load(raw, loader)
    except _NoBreakError as error:
        raise _no_break(path, error.args[0]) from None
    except _TooLargeError as error:
        raise InputError(f"{path}: it expands to more than {error}.", "Repeat less through aliases.") from None
    except yaml.MarkedYAMLError as error:
        _refuse_no_break(raw, path)
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}.", "Correct the YAML; indent with spaces.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{path}: not readable as YAML: {reason}.", "Save it as plain YAML in UTF-8.") from None
    if data is not None and not isinstance(data, dict):
        _refuse_no_break(raw, path)
        raise InputError(f"{path}: expected keys and values.", "Write it as `key: value` lines.")
    if data and "version" in data and loader is StrictLoader:
        data["version"] = unquoted(data["version"])
    return data or {}


def _refuse_no_break(raw: bytes, path: Path) -> None:
    """Only for a file that has already failed, since prose may rightly hold one."""
    for number, line in enumerate(raw.decode(errors="replace").splitlines(), 1):
        if _NO_BREAK in line and _NO_BREAK_AS_SYNTAX.match(line[:1000]):
            raise _no_break(path, number) from None


def _no_break(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: a no-break space (U+00A0) stands where YAML needs a space.", _NO_BREAK_FIX)


def parse(model: type[Model], data: object, source: object) -> Model:
    """Validate `data`. `source` is what the message names: a path, a flag or a request."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise explain(model, error, source) from None


def explain(model: type[BaseModel], error: ValidationError, source: object, only: str | None = None) -> InputError:
    """The first problem, or the first in the key `only`, and every unknown key."""
    problems = [each for each in error.errors() if only is None or each["loc"][:1] == (only,)]
    first = _explain_first(model, problems, source)
    unknown = [f"`{_where(each):.80}`" for each in problems[1:] if each["type"] == "extra_forbidden"]
    if not unknown or isinstance(first, NewerFormatError):
        return first
    more = f", and {len(unknown) - _MOST_NAMED} more" * (len(unknown) > _MOST_NAMED)
    return InputError(f"{first.message} Other unknown keys: {', '.join(unknown[:_MOST_NAMED])}{more}.", first.fix)


def _where(problem: ErrorDetails) -> str:
    return ".".join(str(part) for part in problem["loc"])


def _explain_first(model: type[BaseModel], problems: list[ErrorDetails], source: object) -> InputError:
    for problem in problems:  # whatever else is wrong follows from this
        if problem["type"] == "literal_error" and problem["loc"][-1:] == ("version",) and is_newer(problem["input"]):
            return NewerFormatError(source, problem["input"])
    problem = problems[0]
    where = _where(problem)
    if _NO_BREAK in where or (isinstance(problem["input"], str) and _NO_BREAK in problem["input"]):
        return InputError(f"{source}: `{where}` holds a no-break space (U+00A0).", _NO_BREAK_FIX)
    if problem["type"] == "extra_forbidden":
        known = _keys_beside(model, problem["loc"])
        nearest = difflib.get_close_matches(str(problem["loc"][-1]).lower(), known, n=1, cutoff=0.4)
        fix = f"Did you mean `{nearest[0]}`?" if nearest else f"Remove it. The keys here are: {', '.join(known)}."
        return InputError(f"{source}: unknown key `{where}`.", fix)
    if problem["type"] == "missing":
        return InputError(f"{source}: `{where}` is missing.", "Add it.")
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not where:
        return InputError(f"{source}: {reason}.")
    return InputError(f"{source}: `{where}`: {reason}.", f"Change its value, which is {problem['input']!r:.80}.")


def _keys_beside(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for part in location[:-1]:
        if field := model.model_fields.get(str(part)):
            model = next(models_in(field.annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from models_in(argument)
