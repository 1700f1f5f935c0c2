"""Compose's `extends`: how a service's own keys are laid over those of the service that it starts from."""

import os
from pathlib import Path
from typing import Any, TypeVar

from stockade.inputs.compose import schema
from stockade.inputs.compose.forms import names_no_folder

Merged = TypeVar("Merged", bound=schema.Section)

_REPLACED = {"command", "entrypoint", "test"}
_BY_TARGET = {"volumes", "tmpfs"}


def merged(base: Merged, own: Merged) -> Merged:
    changes = {key: _merged(key, getattr(base, key), getattr(own, key)) for key in own.model_fields_set}
    return base.model_copy(update=changes)


def _merged(key: str, base: Any, own: Any) -> Any:
    if isinstance(base, schema.Section) and isinstance(own, schema.Section):
        return merged(base, own)
    if isinstance(base, dict) and isinstance(own, dict):
        return base | {name: _merged(name, base.get(name), value) for name, value in own.items()}
    if not (isinstance(base, tuple) and isinstance(own, tuple)) or key in _REPLACED:
        return own
    if key in _BY_TARGET:
        return tuple({mount.target: mount for mount in (*base, *own)}.values())
    return (*base, *(item for item in own if item not in base))


def anchored(service: schema.Service, directory: Path) -> schema.Service:
    """With its paths made absolute, since they start from its own file and not from the one that extends it."""

    def moved(section: Merged, key: str) -> Merged:
        return section.model_copy(update={key: str(directory / os.path.expanduser(getattr(section, key)))})

    def moved_build(build: schema.BuildSection) -> schema.BuildSection:
        contexts = {
            name: given if names_no_folder(given) else str(directory / os.path.expanduser(given))
            for name, given in build.additional_contexts.items()
        }
        return moved(build, "context").model_copy(update={"additional_contexts": contexts})

    changes = {
        "volumes": tuple(moved(m, "source") if m.type == "bind" and m.source else m for m in service.volumes),
        "env_file": tuple(moved(file, "path") for file in service.env_file),
        "build": service.build and moved_build(service.build),
    }
    return service.model_copy(update=changes)
