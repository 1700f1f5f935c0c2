"""Loads what a task gives Docker, by Inspect's conventions. Nothing is pulled, built or started."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stockade.errors import InputError
from stockade.inputs.compose import schema
from stockade.inputs.compose.builds import ImageBuild, read_build, suppliers
from stockade.inputs.compose.env_files import read_env_file
from stockade.inputs.compose.isolations import Choice, possible_isolations
from stockade.inputs.compose.networking import translate_network
from stockade.inputs.compose.no_effect import of_copies, of_resources
from stockade.inputs.compose.services import Translator
from stockade.inputs.compose.sources import Declared, HostFiles, Sources, located
from stockade.inputs.compose.unsupported import Survey
from stockade.inputs.compose.variables import Variables
from stockade.spec.cell.cell import DEFAULT_IMAGE, MAX_SERVICES, CellSpec, Labels
from stockade.spec.cell.image import canonical
from stockade.spec.document import parse
from stockade.spec.policy.egress import Egress
from stockade.spec.policy.policy import Policy

INSPECT_IMAGE = "python:3.12-bookworm"
CONFIG_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")
_MAX_SERVICES_BYTES = 8_000_000  # so that a request can carry them
_WIRING = {"networks", "network_mode"}


@dataclass(frozen=True)
class Project:
    source: str
    spec: CellSpec  # a service in `builds` or `per_sample` has a stand-in for its image until `stock` is called
    builds: dict[str, ImageBuild]
    suppliers: dict[str, dict[str, str]]  # by service, in the order to stock them: an image's name, and who builds it
    local_images: frozenset[str]  # never pulled
    copies: dict[str, Path]  # each is a file or a folder
    notices: tuple[str, ...]
    per_sample: frozenset[str]  # services whose image awaits a sample's metadata
    generic: bool  # the task gave no configuration at all
    isolations: tuple[Choice, ...]  # those under which it may start: one, once there is a sample


def is_dockerfile(path: Path) -> bool:
    return path.stem == "Dockerfile" or path.suffix == ".Dockerfile"


def load(
    config: Path | dict[str, Any] | None,
    *,
    metadata: Mapping[str, Any] | None,
    policy: Policy,
    labels: Labels | None = None,
) -> Project:
    """`metadata` is None before there is a sample: keys that depend on it are then left for later.

    `labels` select among the policy's overrides of isolation. Without them, and before a sample, the task is unknown.
    """
    if config is None:
        config = next((Path(name) for name in CONFIG_FILES if os.path.isfile(name)), None)
    directory = Path(os.path.realpath(config)).parent if isinstance(config, Path) else Path.cwd()
    source = str(config) if isinstance(config, Path) else "the task's sandbox configuration"
    files = HostFiles([directory, *_contexts_in_python(config)], policy.compose.paths)

    def attempt(given: Path | dict[str, Any] | None, name: str) -> Project:
        return _load(given, name, directory, files, metadata, policy, labels)

    try:
        return attempt(config, source)
    except InputError as error:
        if config is None or (isinstance(config, Path) and is_dockerfile(config)):
            raise
        raise Survey(files, attempt).everything(error, config, source, directory) from None


def _load(
    config: Path | dict[str, Any] | None,
    source: str,
    directory: Path,
    files: HostFiles,
    metadata: Mapping[str, Any] | None,
    policy: Policy,
    labels: Labels | None,
) -> Project:
    notices: list[str] = []
    sources = Sources(Variables(metadata, policy.compose.environment, notices), files)

    if config is None:
        sources.add(_lone_service({"image": DEFAULT_IMAGE}, policy), source, directory)
        notices.append(f"The task names no image: it gets {INSPECT_IMAGE} if that is stocked, else {DEFAULT_IMAGE}.")
    elif isinstance(config, dict):
        # Through JSON, so that `true` and `1` become the text that they would be in a file.
        text = json.loads(json.dumps(config), parse_int=str, parse_float=str)
        sources.add(_booleans_as_text(text), source, directory)
    elif is_dockerfile(config):
        build = {"dockerfile": os.path.realpath(config).replace("$", "$$")}
        sources.add(_lone_service({"build": build}, policy), source, directory)
    else:
        if os.path.isfile(directory / ".env"):
            # What its lines name is of no concern to a task that does not use them, so they raise no notice.
            quiet = Variables(metadata, policy.compose.environment, [])
            sources.variables.defaults = read_env_file(directory / ".env", quiet, {})
        sources.read(config)

    with located(source):
        chosen = {name: sources.services[name] for name in _start_list(sources, notices)}
    translator = Translator(sources, notices)
    services, builds, size = [], {}, 0
    for name, declared in chosen.items():
        with located(declared.source):
            if declared.service.build and not declared.per_sample:
                builds[name] = read_build(declared.service.build, declared.directory, translator)
            services.append(translator.translate(name, declared, _image(name, declared)))
            if (size := size + len(json.dumps(services[-1].model_dump()))) > _MAX_SERVICES_BYTES:
                fix = "Put long values in files, and mount those."
                raise InputError(f"with it, the services' settings are more than {_MAX_SERVICES_BYTES:,} bytes.", fix)

    with located(source):
        used = {attachment.network for service in services for attachment in service.networks}
        declared_networks = {"default": schema.Network()} | sources.networks
        networks = {name: translate_network(name, each) for name, each in declared_networks.items() if name in used}
        fields = {"services": services, "networks": networks, "allow_domains": sources.allow_domains}
        spec = parse(CellSpec, fields, source)
        supplied = suppliers(chosen, builds)
        wired = not (sources.waiting_networks or any(each.waiting & _WIRING for each in chosen.values()))
        isolations, taken = possible_isolations(spec, policy, labels, has_sample=metadata is not None, wired=wired)
        notices += taken
    notices += [*of_resources(sources, used), *of_copies(services, translator.copies)]
    if builds and policy.build.egress == Egress() and not policy.build.mirror:
        notices.append(
            "Builds have no internet; name what a Dockerfile downloads from under `build.egress.allow`, or set "
            "`build.egress.package_sources`."
        )
    per_sample: set[str] = set()
    for name, makers in supplied.items():
        if chosen[name].per_sample or per_sample.intersection(makers.values()):
            per_sample.add(name)
    return Project(
        source=source,
        spec=spec,
        builds=builds,
        suppliers=supplied,
        local_images=frozenset(
            each.service.image
            for each in chosen.values()
            if each.service.image and (each.service.local or each.service.pull_policy == "never")
        ),
        copies=translator.copies,
        notices=tuple(dict.fromkeys(notices)),
        per_sample=frozenset(per_sample),
        generic=config is None,
        isolations=isolations,
    )


def _contexts_in_python(config: Path | dict[str, Any] | None) -> Iterator[Path]:
    """Inspect makes these absolute, and they are all that tells where a task with a ComposeConfig lies."""
    if isinstance(config, dict) and isinstance(services := config.get("services"), dict):
        for service in services.values():
            match service:
                case {"build": {"context": str(context)}} | {"build": str(context)} if os.path.isabs(context):
                    yield Path(os.path.realpath(context))


def _lone_service(origin: dict[str, Any], policy: Policy) -> dict[str, Any]:
    """What Inspect writes for a task with no compose file. Only a policy that opens egress gives it a network."""
    network = {"network_mode": "none"} if policy.egress == Egress() and not policy.mirror else {}
    return {"services": {"default": {**origin, **network, "command": "tail -f /dev/null", "init": "true"}}}


def _booleans_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _booleans_as_text(item) for key, item in value.items()}
    return str(value).lower() if isinstance(value, bool) else value


def _start_list(sources: Sources, notices: list[str]) -> list[str]:
    """The services that Compose would start, the default first."""
    for name in [name for name, declared in sources.services.items() if declared.service.profiles]:
        notices.append(f"Service `{name}` has `profiles`, so it is not started.")
        del sources.services[name]
    names = list(sources.services)
    if not names:
        raise InputError("there are no `services`.", "Add one named `default`, with an `image` or a `build`.")
    if len(names) > MAX_SERVICES:
        raise InputError(f"{len(names)} services are more than a cell's limit of {MAX_SERVICES}.", "Merge some.")
    marked = [name for name in names if sources.services[name].service.default]
    if len(marked) > 1:
        raise InputError(f"`{marked[0]}` and `{marked[1]}` both have `x-default: true`.", "Keep it on one.")
    default = marked[0] if marked else "default"
    if default not in names:
        raise InputError("no service is the default.", "Name one `default`, or give one `x-default: true`.")
    return [default, *(name for name in names if name != default)]


def _image(name: str, declared: Declared) -> str:
    if declared.service.image:
        canonical(declared.service.image)
        return declared.service.image
    if declared.service.build or declared.per_sample:
        return f"pending/{name.lower()}"
    raise InputError("it has neither an `image` nor a `build`.", "Add one, and check any `${...}` in it.")
