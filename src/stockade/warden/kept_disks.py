"""The scratch disks that outlive their cells. Each is a file and a record; nothing here mounts or reads one."""

import logging
import os
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime

from stockade.errors import HostError
from stockade.spec.cell.cell import CellSpec, Labels
from stockade.spec.document import Frozen
from stockade.spec.home import Home
from stockade.spec.policy.microvm import Isolation
from stockade.spec.records import read_each, read_record
from stockade.warden.principal import Principal

_DISK, _RECORD = "disk.ext4", "record.json"

log = logging.getLogger(__name__)


class Kept(Frozen):
    version: Literal[1] = 1
    cell: str
    run: str
    uid: int
    labels: Labels
    isolation: Isolation  # and so whose kernel wrote the disk
    spec: CellSpec  # of a cell that opens it
    policy: dict[str, Any]  # likewise
    id_base: int  # root's id on the disk
    whole: bool  # false if a guest died before it had written everything out
    disk_bytes: int
    expires: AwareDatetime

    @property
    def has_expired(self) -> bool:
        return self.expires <= datetime.now(UTC)


class KeptDisks:
    def __init__(self, home: Home) -> None:
        self._folder = home.kept
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for folder in self._folder.iterdir():
            if not (folder / _RECORD).exists():  # a warden died between `hold` and `add`
                shutil.rmtree(folder, ignore_errors=True)
        records, problems = read_each(self._folder.glob(f"*/{_RECORD}"), lambda path: read_record(path, Kept))
        self._records = {record.cell: record for record in records.values()}
        for problem in problems:
            log.error("%s", problem)

    def disk(self, cell: str) -> Path:
        return self._folder / cell / _DISK

    def hold(self, cell: str, scratch: Path) -> None:
        """Give the disk a second name, which teardown does not remove. `add` or `remove` must follow."""
        self.disk(cell).parent.mkdir()
        os.link(scratch, self.disk(cell))

    def add(self, record: Kept) -> None:
        disk = self.disk(record.cell)
        os.chown(disk, 0, 0)  # its hypervisor's id will go to another cell
        (draft := disk.with_name("draft")).write_text(record.model_dump_json())
        draft.rename(disk.with_name(_RECORD))
        self._records[record.cell] = record

    def records(self) -> list[Kept]:
        return [record for record in list(self._records.values()) if not record.has_expired]

    def find(self, cell: str, caller: Principal) -> Kept | None:
        record = self._records.get(cell)
        if not record and re.fullmatch("[0-9a-f]{12}", cell) and caller.is_root:
            read_record(self._folder / cell / _RECORD, Kept)  # which says what is wrong with one that was passed over
        return record if record and not record.has_expired and caller.may_use(record.uid) else None

    def expired(self) -> list[str]:
        return [record.cell for record in list(self._records.values()) if record.has_expired]

    def remove(self, cell: str) -> None:
        """A cell that has the disk open keeps it until it ends. Freeing a large file is slow, so use a thread."""
        folder = self._folder / cell
        try:
            for name in (_RECORD, "draft", _DISK):
                (folder / name).unlink(missing_ok=True)
            self._records.pop(cell, None)
            folder.rmdir()
        except FileNotFoundError:
            pass
        except OSError as error:
            raise HostError(f"{folder} could not be removed: {error.strerror}.", "Remove it as root.") from None
