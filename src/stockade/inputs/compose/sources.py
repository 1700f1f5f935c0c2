"""Reads a compose file and those that it includes, and decides which host files they may name."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stockade.errors import InputError
from stockade.inputs.compose import schema
from stockade.inputs.compose.extending import anchored, merged
from stockade.inputs.compose.loader import ComposeLoader
from stockade.inputs.compose.variables import Variables, awaits_sample, readable
from stockade.spec.document import parse, read_yaml

MAX_INCLUDES = 32
MAX_EXTENDS = 8
MAX_DECLARED_SERVICES = 256  # with those that `profiles` leave out
_FILE_FOR_EACH = "Give each such sample a compose file of its own, in its `sandbox`."


@contextlib.contextmanager
def located(source: object) -> Iterator[None]:
    """Put the file's name, or the service's, before any refusal that lacks it."""
    try:
        yield
    except InputError as error:
        message = error.message if error.message.startswith(str(source)) else f"{source}: {error.message}"
        raise InputError(readable(message), error.fix and readable(error.fix)) from None


@dataclass(frozen=True)
class Declared:
    """A service as one file declares it."""

    service: schema.Service
    source: str
    directory: Path  # what its relative paths start from
    waiting: frozenset[str]  # keys that are left out until there is a sample

    @property
    def per_sample(self) -> bool:
        """Its image, or whether to fetch it, is not known yet."""
        return bool(self.waiting & {"image", "build", "x-local", "pull_policy", "profiles"})


@dataclass
class Sources:
    variables: Variables
    files: "HostFiles"
    services: dict[str, Declared] = field(default_factory=dict)
    networks: dict[str, schema.Network] = field(default_factory=dict)
    volumes: dict[str, schema.Volume] = field(default_factory=dict)
    # By `secrets` or `configs` and name, with the folder that its path starts from.
    contents: dict[tuple[str, str], tuple[schema.Content, Path]] = field(default_factory=dict)
    allow_domains: list[str] = field(default_factory=list)
    waiting_networks: set[str] = field(default_factory=set)  # those with a key that awaits a sample
    _read: set[Path] = field(default_factory=set)

    def read(self, path: Path, directory: Path | None = None) -> None:
        real = Path(os.path.realpath(path))
        if real in self._read:
            return
        self._read.add(real)
        if len(self._read) > MAX_INCLUDES:
            raise InputError(f"{path}: more than {MAX_INCLUDES} files are included.", "Merge some of them.")
        self.add(read_yaml(path, ComposeLoader), str(path), directory or real.parent)

    def add(self, data: dict[str, Any], source: str, directory: Path) -> None:
        with located(source):
            file, waiting_networks = self._file(data, source)
            if len(self.services) + len(file.services) > MAX_DECLARED_SERVICES:
                raise InputError(f"it declares more than {MAX_DECLARED_SERVICES} services.", "Remove the unused ones.")
        self.waiting_networks |= waiting_networks
        for name in file.services:
            where = f"{source}, service `{name}`"
            if name in self.services:
                raise InputError(f"{where}: already declared in {self.services[name].source}.", "Rename one of them.")
            with located(where):
                service, waiting = self._service(file.services, name, where, directory)
                if "x-default" in waiting:
                    raise InputError("`x-default` cannot depend on a sample's metadata.", _FILE_FOR_EACH)
            self.services[name] = Declared(service, where, directory, frozenset(waiting))
        self.networks = file.networks | self.networks
        self.volumes = file.volumes | self.volumes
        for kind, declared in (("secrets", file.secrets), ("configs", file.configs)):
            self.contents = {(kind, name): (each, directory) for name, each in declared.items()} | self.contents
        self.allow_domains += [domain for domain in file.kubernetes.allow_domains if not awaits_sample(domain)]
        for include in file.include:
            base = directory / include.project_directory if include.project_directory else None
            with located(source):
                if awaits_sample(include.model_dump()):
                    raise InputError("`include` cannot depend on a sample's metadata.", _FILE_FOR_EACH)
                self.files.vet(include.path, directory)
            self.read(directory / include.path, base)

    def _file(self, data: dict[str, Any], source: object) -> tuple[schema.File, set[str]]:
        """The file, and those of its networks from which a key was left out because it awaits a sample."""
        data, waiting_networks = self.variables.interpolate(data), set()
        for section, model in (("networks", schema.Network), ("volumes", schema.Volume)):
            for name, written in data[section].items() if isinstance(data.get(section), dict) else ():
                data[section][name], waiting = _sifted(written, model)
                if waiting and section == "networks":
                    waiting_networks.add(name)
        return parse(schema.File, data, source), waiting_networks

    def _service(
        self, services: dict[str, Any], name: str, where: str, directory: Path, depth: int = 0
    ) -> tuple[schema.Service, set[str]]:
        """The service with all that it extends, and those of its keys that await a sample."""
        known, waiting = _sifted(services[name], schema.Service)
        service = parse(schema.Service, known, where)
        args = service.build.args if service.build else {}
        if any(value is None and self.variables.awaits(key) for key, value in args.items()):
            waiting.add("build")
        if not (extends := service.extends):
            return service, waiting | ({"image"} if "extends" in waiting else set())
        if depth == MAX_EXTENDS:
            raise InputError(f"`extends` is a loop, or more than {MAX_EXTENDS} deep.", "Shorten the chain.")
        if extends.file:
            self.files.vet(extends.file, directory)
            path = directory / extends.file
            services = self._file(read_yaml(path, ComposeLoader), path)[0].services
            directory, where = path.parent, f"{path}, service `{extends.service}`"
        if extends.service not in services:
            raise InputError(
                f"it extends `{extends.service}`, which {extends.file or 'its file'} lacks.", "Correct `extends`."
            )
        base, inherited = self._service(services, extends.service, where, directory, depth + 1)
        # The base's value for a key that awaits a sample may be replaced, so it is not judged yet.
        base = schema.Service.model_construct(**{key: getattr(base, key) for key in base.model_fields_set - waiting})
        # Two `build` sections are merged, so the service's own does not settle the base's.
        return merged(anchored(base, directory), service), waiting | (
            inherited - (service.model_fields_set - {"build"})
        )


def _sifted(written: Any, model: type[schema.Section]) -> tuple[Any, set[str]]:
    """A section without the keys that await a sample, and those keys. One that no value would make right stays."""
    if not isinstance(written, dict):
        return written, set()
    read = {field.alias or name for name, field in model.model_fields.items()}
    waiting = {key for key, value in written.items() if key in read and awaits_sample(value)}
    return {key: value for key, value in written.items() if key not in waiting}, waiting


class HostFiles:
    """A task may copy its own files into a cell. Anything else on the host needs the policy's word."""

    def __init__(self, directories: Sequence[Path], granted: Sequence[str]) -> None:
        # A task's compose file often sits some folders below files that it shares with others.
        own = {*directories, *(next(filter(_is_project_root, (each, *each.parents)), each) for each in directories)}
        self._roots = [root for root in own if not _holds_home(root)] + [Path(path).resolve() for path in granted]
        self._where = (
            f"{directories[0]} holds your home folder, so move the task into a folder of its own"
            if _holds_home(directories[0])
            else "Keep it in the task's own folder"
        )

    def vet(self, written: str, directory: Path) -> Path:
        """The real path, which may not exist."""
        path = Path(os.path.realpath(directory / written))
        if not any(path.is_relative_to(root) for root in self._roots):
            raise InputError(
                f"`{written}` is {path}, which lies outside the task's own files.",
                f"{self._where}, or list it under `compose.paths` in the policy.",
            )
        return path

    def resolve(self, written: str, directory: Path) -> Path:
        """The real path of something to copy."""
        path = self.vet(os.path.expanduser(written), directory)
        if not (os.path.isdir(path) or os.path.isfile(path)):
            what = "is not a file or folder, so it cannot be copied" if os.path.exists(path) else "does not exist"
            raise InputError(f"`{written}` is {path}, which {what}.", "Name a file or folder of the task.")
        return path


def _holds_home(path: Path) -> bool:
    return Path.home().resolve().is_relative_to(path)


def _is_project_root(folder: Path) -> bool:
    top_package = os.path.exists(folder / "__init__.py") and not os.path.exists(folder.parent / "__init__.py")
    return top_package or os.path.exists(folder / ".git")
