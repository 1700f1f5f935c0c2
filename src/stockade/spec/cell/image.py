"""Image names as Docker writes them, and the settings that an image carries."""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from stockade.errors import InputError
from stockade.spec.cell.cell import Healthcheck, Service, may_cover
from stockade.spec.document import Frozen, parse

_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_HOST = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-fA-F:]+\])(?::[0-9]{{1,5}})?")
_PART = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_HUB = ("docker.io", "index.docker.io")
MAX_VOLUMES = 64


def canonical(reference: str) -> str:
    """The one spelling under which an image is stored: `docker.io/library/debian` becomes `debian:latest`."""
    if DIGEST.fullmatch(reference):
        return reference
    named, at, digest = reference.partition("@")
    *parts, last = named.split("/")
    last, colon, tag = last.partition(":")
    has_host = bool(parts) and (parts[0] == "localhost" or not {".", ":"}.isdisjoint(parts[0]))
    host = parts.pop(0).lower() if has_host else _HUB[0]
    if not (
        len(reference) <= 512
        and _HOST.fullmatch(host)
        and all(_PART.fullmatch(part) for part in [*parts, last])
        and (not colon or _TAG.fullmatch(tag))
        and (not at or DIGEST.fullmatch(digest))
    ):
        raise InputError(
            f"{reference!r:.200} is not an image name.",
            "Write [HOST/]NAME[:TAG][@sha256:DIGEST], with NAME in lower case.",
        )
    if host not in _HUB:
        parts.insert(0, host)
    elif parts == ["library"]:
        parts = []
    elif parts and (parts[0] == "localhost" or "." in parts[0]):
        parts.insert(0, _HUB[0])  # or the first part would read as a host
    return "/".join([*parts, last]) + (f"@{digest}" if at else f":{tag or 'latest'}")


def repository(name: str) -> str:
    """A canonical name without its tag or digest."""
    return name.partition("@")[0] if "@" in name else name.rpartition(":")[0]


def alias_pattern(text: str) -> str:
    """What an alias stands for: one name, or `NAME:*` for every tag and digest of it."""
    return f"{repository(canonical(text[:-1] + 'any'))}:*" if text.endswith(":*") else canonical(text)


class ImageConfig(Frozen):
    env: tuple[str, ...] = ()  # NAME=value
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    working_dir: str = "/"
    user: str = ""  # empty is root
    healthcheck: Healthcheck | None = None
    volumes: tuple[str, ...] = ()

    def arguments(self, service: Service) -> list[str]:
        """The main process's, as Docker merges them. A new entry point discards the image's command, even `[""]`."""
        entrypoint = self.entrypoint if service.entrypoint is None else service.entrypoint
        command = service.command or (() if service.entrypoint else self.command)
        return [*(() if entrypoint == ("",) else entrypoint), *command]


class _DockerHealthcheck(Frozen, extra="ignore"):
    Test: tuple[str, ...] | None = None
    Interval: int = Field(0, ge=0)
    Timeout: int = Field(0, ge=0)
    StartPeriod: int = Field(0, ge=0)
    Retries: int = Field(0, ge=0)


class _DockerConfig(Frozen, extra="ignore"):
    Env: tuple[str, ...] | None = None
    Entrypoint: tuple[str, ...] | None = None
    Cmd: tuple[str, ...] | None = None
    WorkingDir: str | None = None
    User: str | None = None
    Shell: tuple[str, ...] | None = None
    Healthcheck: _DockerHealthcheck | None = None
    Volumes: dict[str, Any] | None = None


def read_config(docker_config: dict[str, Any], source: str) -> ImageConfig:
    """From the `config` object of an OCI or Docker image, in which null and zero mean "not set"."""
    given = parse(_DockerConfig, docker_config, f"the settings of {source}")
    healthcheck = None
    if (check := given.Healthcheck) and check.Test and len(check.Test) > 1:
        shell = (given.Shell or ("/bin/sh", "-c")) if check.Test[0] == "CMD-SHELL" else ()
        healthcheck = Healthcheck(
            test=(*shell, *check.Test[1:]),
            interval_s=check.Interval / 1e9 or 30,
            timeout_s=check.Timeout / 1e9 or 30,
            start_period_s=check.StartPeriod / 1e9,
            retries=check.Retries or 3,
        )
    return ImageConfig(
        env=given.Env or (),
        entrypoint=given.Entrypoint or (),
        command=given.Cmd or (),
        working_dir=given.WorkingDir or "/",
        user=given.User or "",
        healthcheck=healthcheck,
        volumes=_volumes(given.Volumes or {}),
    )


def _volumes(written: Iterable[str]) -> tuple[str, ...]:
    """Those that a service could also have asked for. An image may be a stranger's, and each costs root a copy."""
    paths = {posixpath.normpath("/" + path.lstrip("/")) for path in written if len(path) < 4096 and "\0" not in path}
    return tuple(sorted(filter(may_cover, paths))[:MAX_VOLUMES])
