"""Remembers the host's package sources from one build to the next. Asking for them takes longer than a rebuild."""

import contextlib
import glob
import os
import re
import sys
import time
from typing import Literal

from stockade.errors import HostError
from stockade.inputs.package_sources import announce, host_package_sources
from stockade.spec.digests import digest_of
from stockade.spec.document import Frozen
from stockade.spec.hosts import client_home
from stockade.spec.policy.policy_files import PackageSources
from stockade.spec.records import read_record

_KEPT_S = 600  # a private cache's address may change, and so may a file that is not listed here
_VARIABLES = re.compile(r"(?i)(PIP_|NPM_|APT_|GO|XDG_CONFIG).*|PATH|HOME")
_FILES = (
    "/etc/hosts", "/etc/apt/sources.list", "/etc/apt/sources.list.d/*", "/etc/pip.conf", "~/.config/pip/pip.conf",
    "~/.pip/pip.conf", f"{sys.prefix}/pip.conf", "$PIP_CONFIG_FILE", "~/.npmrc", "~/.config/go/env",
)  # fmt: skip


class _Answer(Frozen):
    version: Literal[1] = 1
    settings: str
    sources: PackageSources


def recent_package_sources(reuse: bool) -> PackageSources:
    path, settings = client_home().path / "package-sources.json", _settings_digest()
    with contextlib.suppress(OSError, HostError):  # it only saves time
        status = path.stat()
        is_good = reuse and status.st_uid == os.geteuid() and 0 <= time.time() - status.st_mtime < _KEPT_S
        if is_good and (answer := read_record(path, _Answer)) and answer.settings == settings:
            announce(answer.sources)
            return answer.sources
    sources = host_package_sources()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_Answer(settings=settings, sources=sources).model_dump_json())
    return sources


def _settings_digest() -> str:
    changed = {}
    for pattern in _FILES:
        for name in glob.glob(os.path.expanduser(os.path.expandvars(pattern))):
            with contextlib.suppress(OSError):
                changed[ascii(name)] = os.stat(name).st_ctime_ns
    return digest_of([changed, {name: ascii(os.environ[name]) for name in filter(_VARIABLES.fullmatch, os.environ)}])
