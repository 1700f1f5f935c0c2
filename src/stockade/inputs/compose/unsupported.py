"""Once a compose file is refused, finds every key that would be, so that nobody meets them one run at a time."""

import contextlib
import itertools
import os
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from stockade.errors import InputError
from stockade.inputs.compose import schema
from stockade.inputs.compose.loader import ComposeLoader
from stockade.inputs.compose.sources import MAX_INCLUDES, HostFiles
from stockade.spec.document import explain, models_in, read_yaml

MAX_PROBLEMS = 50
_MAX_TRIALS = 1000
# Whether these are refused depends on their value and on the policy, but on no other key except `runtime`.
_TRIED_ALONE = (
    "runtime", "platform", "network_mode", "extra_hosts", "security_opt", "privileged", "cap_add", "devices", "pid",
    "ipc", "uts",
)  # fmt: skip


@dataclass
class Survey:
    files: HostFiles
    attempt: Callable[[dict[str, Any], str], object]  # loads a file's contents under that name, or raises
    _read: set[Path] = field(default_factory=set)
    _trials: int = 0

    def everything(self, first: InputError, config: Path | dict[str, Any], source: str, directory: Path) -> InputError:
        """`first`, with whatever else is unsupported."""
        if isinstance(config, Path):
            self._read.add(config.resolve())  # an included file may include it again
        found = list(itertools.islice(self._file(config, source, directory), MAX_PROBLEMS + 1))
        problems = [first] * all(each.fix != first.fix for each in found) + found
        if len(problems) == 1:
            return first
        count = len(problems) if len(problems) <= MAX_PROBLEMS else f"more than {MAX_PROBLEMS}"
        lines = [
            f"\n  {each.message.removeprefix(source).lstrip(':, ')} {each.fix or ''}".rstrip()
            for each in problems[:MAX_PROBLEMS]
        ]
        return InputError(f"{source}: {count} things must change:{''.join(lines)}", "Change each as its line says.")

    def _file(self, config: Path | dict[str, Any], source: str, directory: Path) -> Iterator[InputError]:
        try:
            data = read_yaml(config, ComposeLoader) if isinstance(config, Path) else config
        except InputError:
            return  # the loader says why, once it gets that far
        yield from _keys(schema.File, data, source)
        services = {name: each for name, each in _mapping(data.get("services")).items() if isinstance(each, dict)}
        started = [name for name, each in services.items() if not each.get("profiles")]
        has_runc = any(services[name].get("runtime") == "runc" for name in started)
        for name, service in services.items():
            where = f"{source}, service `{name}`"
            yield from _keys(schema.Service, service, where)
            if name in started:
                yield from self._values(str(name), service, source, has_runc)
                yield from self._binds(service, where, directory)
        for include in data["include"] if isinstance(data.get("include"), list) else ():
            written = include.get("path") if isinstance(include, dict) else include
            with contextlib.suppress(InputError):
                path = self.files.vet(str(written), directory)
                if path not in self._read and len(self._read) < MAX_INCLUDES:
                    self._read.add(path)
                    yield from self._file(path, str(path), path.parent)

    def _values(self, name: str, service: dict[str, Any], source: str, has_runc: bool) -> Iterator[InputError]:
        # An override may give another isolation to the whole of a cell in which some service asks for runc.
        beside = {f"{name}-runc": {"image": "any", "runtime": "runc"}} if has_runc else {}
        if beside and self._refusal({name: {"image": "any", "x-default": "true"}, **beside}, source):
            beside = {}
        own = {"runtime": "runc"} if beside and service.get("runtime") == "runc" else {}
        for key in _TRIED_ALONE:
            value = service.get(key)
            if value is None or "$" in str(value) or _wrong_value(schema.Service, key, value, source):
                continue
            for part in [[each] for each in value] if isinstance(value, list) else [value]:
                lone = {"image": "any", "x-default": "true", **own, key: part}
                if refusal := self._refusal({name: lone, **beside}, source):
                    yield refusal

    def _binds(self, service: dict[str, Any], where: str, directory: Path) -> Iterator[InputError]:
        for each in service["volumes"] if isinstance(service.get("volumes"), list) else ():
            try:
                volume = schema.Service.model_validate({"volumes": [each]}).volumes[0]
            except (InputError, ValidationError):
                continue  # `_keys` has named it
            if volume.type == "bind" and volume.source and "$" not in str(each):
                try:
                    self.files.vet(os.path.expanduser(volume.source), directory)
                except InputError as error:
                    yield InputError(f"{where}: {error.message}", error.fix)

    def _refusal(self, services: dict[str, Any], source: str) -> InputError | None:
        self._trials += 1
        try:
            if self._trials <= _MAX_TRIALS:
                self.attempt({"services": services}, source)
        except InputError as error:
            return error
        return None


def _keys(model: type[BaseModel], data: object, where: str) -> Iterator[InputError]:
    fields = {each.alias or name: each for name, each in model.model_fields.items()}
    for key, value in _mapping(data).items():
        inner = next(models_in(fields[key].annotation), None) if key in fields else None
        if inner and isinstance(value, list):
            for part in value:
                yield from _keys(inner, part, f"{where}, in `{key}`")
        elif inner and typing.get_origin(fields[key].annotation) is dict:
            for name, part in _mapping(value).items():
                yield from _keys(inner, part, f"{where}, in `{key}.{name}`")
        elif inner and isinstance(value, dict):
            yield from _keys(inner, value, f"{where}, in `{key}`")
        elif (key not in fields or (isinstance(value, str) and "$" not in value)) and (
            problem := _wrong_value(model, key, value, where)
        ):
            yield problem


def _wrong_value(model: type[BaseModel], key: str, value: object, where: str) -> InputError | None:
    try:
        model.model_validate({key: value})
    except InputError as error:
        return InputError(f"{where}: {error.message}", error.fix)
    except ValidationError as error:
        if any(each["loc"][:1] == (key,) for each in error.errors()):  # the other keys are missing on purpose
            return explain(model, error, where, only=key)
    return None


def _mapping(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
