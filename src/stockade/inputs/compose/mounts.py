"""Translates a service's volumes, binds, secrets and configs."""

import hashlib
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stockade.errors import InputError
from stockade.inputs.compose import schema
from stockade.inputs.compose.sources import Declared, Sources
from stockade.inputs.compose.variables import awaits_sample

_FOLDERS = {"secrets": "/run/secrets", "configs": "/"}


@dataclass
class Mounts:
    sources: Sources
    copies: dict[str, Path] = field(default_factory=dict)

    def fields(self, name: str, declared: Declared, notices: list[str]) -> dict[str, Any]:
        service = declared.service
        mounts = [*self._volumes(name, notices), *(self._mount(name, each, declared, []) for each in service.tmpfs)]
        texts = []
        for kind, grants in (("secrets", service.secrets), ("configs", service.configs)):
            for grant in grants:
                content, directory = self._content(kind, grant.source)
                target = posixpath.join(_FOLDERS[kind], grant.target or grant.source)
                if awaits_sample(content.model_dump()):
                    continue
                if content.file:  # Compose binds it, and so ignores the owner and the mode
                    mounts.append({**self._copy(content.file, directory), "target": target, "read_only": True})
                else:
                    owner = grant.model_dump(include={"uid", "gid", "mode"}, exclude_none=True)
                    texts.append({"path": target, "text": self._text(grant.source, content), **owner})
        return {"mounts": mounts, "text_files": texts}

    def _volumes(self, name: str, notices: list[str]) -> list[dict[str, Any]]:
        """With those that `volumes_from` brings. Where two have one target, the nearer wins."""
        by_target: dict[str, dict[str, Any]] = {}
        for lender, read_only in self._lenders(name):
            declared = self.sources.services[lender]
            for each in declared.service.volumes:
                if lender == name or each.type != "tmpfs":
                    mount = self._mount(lender, each, declared, notices if lender == name else [])
                    by_target.setdefault(each.target, mount | {"read_only": read_only or each.read_only})
        return list(by_target.values())

    def _lenders(self, name: str) -> Iterator[tuple[str, bool]]:
        waiting, seen = [(name, False)], {name}
        for lender, read_only in waiting:
            yield lender, read_only
            for other, _, mode in (each.partition(":") for each in self.sources.services[lender].service.volumes_from):
                if other not in self.sources.services or mode not in ("", "ro", "rw"):
                    raise InputError(f"`volumes_from` names `{other}`, which is no service.", "Write NAME or NAME:ro.")
                if other not in seen:
                    seen.add(other)
                    waiting.append((other, read_only or mode == "ro"))

    def _mount(self, name: str, mount: schema.Mount, declared: Declared, notices: list[str]) -> dict[str, Any]:
        common = {"target": mount.target, "read_only": mount.read_only}
        if mount.type == "tmpfs":
            return {"kind": "tmpfs", "size": (mount.tmpfs and mount.tmpfs.size) or None, **common}
        if mount.type == "volume":
            if mount.source and mount.source not in self.sources.volumes:
                raise InputError(
                    f"the volume `{mount.source}` is not declared.",
                    f"Add it under the top-level `volumes`, or write `./{mount.source}` for a folder.",
                )
            source = mount.source or _name("anonymous", name + mount.target)
            return {"kind": "volume", "source": source, "seeded": not mount.volume.nocopy, **common}
        if not mount.source:
            raise InputError(f"the bind at `{mount.target}` has no `source`.", "Name a file or folder of the task.")
        if not mount.read_only:
            notices.append(f"`{mount.source}` is copied in, so writes never reach the host")
        return {**self._copy(mount.source, declared.directory), **common}

    def _copy(self, written: str, directory: Path) -> dict[str, str]:
        path = self.sources.files.resolve(written, directory)
        copy = _name("copy", str(path))
        self.copies[copy] = path
        return {"kind": "copy", "source": copy}

    def _content(self, kind: str, name: str) -> tuple[schema.Content, Path]:
        if (kind, name) not in self.sources.contents:
            raise InputError(f"`{name}` is not among the file's `{kind}`.", f"Add it under the top-level `{kind}`.")
        return self.sources.contents[kind, name]

    def _text(self, name: str, content: schema.Content) -> str:
        text = self.sources.variables.get(content.environment) if content.environment else content.content
        if text is not None:
            return text
        if content.environment:
            raise InputError(
                f"`{name}` is read from `{content.environment}`, which has no value.",
                "Set it, and list it under `compose.environment` in the policy.",
            )
        raise InputError(f"`{name}` has no `file`, `environment` or `content`.", "Give it one of them.")


def _name(kind: str, identity: str) -> str:
    return f"{kind}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]}"
