"""Leaves a scratch disk fit to be kept, and lays a kept one, read-only, under a new cell's."""

import fcntl
import os
import subprocess
from pathlib import Path

from stockade.engine import linux, runtimes
from stockade.engine.cgroups import Cgroup
from stockade.engine.disks import SCRATCH, WORKSPACE
from stockade.engine.streams import EngineError

_KEPT = WORKSPACE / "kept"
_FIFREEZE = 0xC0045877


def still_scratch(services: Cgroup) -> None:
    """Write everything out and take no more writes. Only for a guest that is about to be killed: nothing undoes it."""
    services.freeze()
    directory = os.open(SCRATCH, os.O_RDONLY)
    try:
        fcntl.ioctl(directory, _FIFREEZE, 0)
    finally:
        os.close(directory)


class KeptDisk:
    def __init__(self, device: str, id_base: int, init: Path) -> None:
        """Root copies here without confinement, so it is done before any service runs and could swap in a link."""
        self._id_base, self._init = id_base, init
        _KEPT.mkdir(mode=0o700)
        linux.mount(device, _KEPT, "ext4", linux.MS_RDONLY | linux.MS_NODEV)
        # An overlay cannot be shown with other ids, as these must be.
        if shared := [path for name in ("volume", "copy") if (path := _KEPT / name).is_dir()]:
            done = subprocess.run(["cp", "-a", *shared, SCRATCH], capture_output=True)
            if done.returncode:
                raise EngineError(f"the kept volumes could not be copied: {done.stderr.decode(errors='replace')[:300]}")

    def layer(self, directory: Path, id_base: int) -> Path | None:
        """All that this service changed, owned by the same users as it was then. None if it never started."""
        changes = _KEPT / "layers" / directory.name / "upper"
        if not changes.is_dir():
            return None
        if id_base in (0, self._id_base):
            return changes
        users, network = runtimes.new_namespaces(self._init, id_base, inner_base=self._id_base)
        assert users is not None
        (shifted := directory / "kept").mkdir()
        linux.bind_with_ids(changes, shifted, users)
        os.close(users)
        os.close(network)
        return shifted
