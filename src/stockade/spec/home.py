"""Where things lie under STOCKADE_HOME."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(Path(os.environ.get("STOCKADE_HOME") or "/var/lib/stockade").absolute())

    @property
    def socket(self) -> Path:
        return self.path / "warden.sock"

    @property
    def log(self) -> Path:
        return self.path / "warden.log"

    @property
    def host_policy(self) -> Path:
        return self.path / "host-policy.yaml"

    @property
    def ledger(self) -> Path:
        return self.path / "ledger"

    @property
    def cells(self) -> Path:
        return self.path / "cells"

    @property
    def images(self) -> Path:
        return self.path / "images"

    @property
    def evidence(self) -> Path:
        return self.path / "evidence"

    @property
    def kept(self) -> Path:
        return self.path / "kept"

    @property
    def output(self) -> Path:
        return self.path / "output"

    @property
    def tools(self) -> Path:
        return self.path / "tools"

    @property
    def tools_bin(self) -> Path:
        return self.tools / "bin"
