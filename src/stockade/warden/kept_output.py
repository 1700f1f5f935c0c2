"""The output of ended cells' services. It may hold flags and secrets, so it stays out of the evidence."""

import base64
import contextlib
import logging
import os
import re
import time
from typing import Literal

from stockade.cell.output import Tail
from stockade.spec.document import Frozen
from stockade.spec.home import Home
from stockade.spec.records import read_record
from stockade.warden.principal import Principal

KEPT_DAYS = 7
MAX_CELLS, MAX_BYTES = 10_000, 256 << 20

log = logging.getLogger(__name__)


class _Tail(Frozen):
    data: str  # base64
    written: int


class _Record(Frozen):
    version: Literal[1] = 1
    uid: int
    services: dict[str, _Tail]


class KeptOutput:
    def __init__(self, home: Home) -> None:
        self._folder = home.output
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def add(self, cell: str, uid: int, tails: dict[str, Tail]) -> None:
        services = {
            name: _Tail(data=base64.b64encode(tail.kept).decode(), written=tail.written) for name, tail in tails.items()
        }
        try:
            (draft := self._folder / f"{cell}.draft").write_text(_Record(uid=uid, services=services).model_dump_json())
            draft.rename(draft.with_suffix(".json"))
        except OSError as error:
            log.error("the output of cell %s could not be kept: %s", cell, error)

    def find(self, cell: str, caller: Principal) -> dict[str, Tail] | None:
        record = read_record(self._folder / f"{cell}.json", _Record) if re.fullmatch("[0-9a-f]{12}", cell) else None
        if not record or not caller.may_use(record.uid):
            return None
        return {
            name: Tail(bytearray(base64.b64decode(each.data)), each.written) for name, each in record.services.items()
        }

    def expire(self) -> None:
        """The oldest go first."""
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        oldest, total = time.time() - KEPT_DAYS * 86400, 0
        for count, (written, size, path) in enumerate(sorted(files, reverse=True)):
            total += size
            if written < oldest or count >= MAX_CELLS or total > MAX_BYTES:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
