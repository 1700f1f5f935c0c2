"""The host jail round QEMU: its own uid and namespaces, no capabilities, and a read-only root of its own files."""

import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from stockade.cell.allocation import Allocation
from stockade.cell.microvm.hypervisor import hypervisor_uid
from stockade.errors import HostError


def jail_argv(
    allocation: Allocation, argv: Sequence[str], files: Mapping[str, Path], *, kvm: bool = False
) -> list[str]:
    """A command line that runs `argv` as a hypervisor. `files` maps paths in the jail to the host's files."""
    setpriv, uid = "/usr/bin/setpriv", hypervisor_uid(allocation)
    shown = allocation.tools.tree.with_libraries(setpriv) | dict(files)
    folders = sorted({str(parent) for name in shown for parent in Path(name).parents[:-1]})
    return [
        "bwrap",
        "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try",
        # bubblewrap stays as PID 1, since its parent's death could not signal a process of another uid.
        "--die-with-parent", "--clearenv", "--hostname", "jail",
        *(word for folder in folders for word in ("--dir", folder)),
        *(word for name, path in shown.items() for word in ("--ro-bind", str(path), name)),
        *(("--dir", "/dev", "--dev-bind", str(_kvm_node(allocation)), "/dev/kvm") if kvm else ()),
        "--remount-ro", "/",
        # setpriv needs these three to give up all of them.
        "--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_SETPCAP",
        setpriv, f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--no-new-privs",
        "--inh-caps=-all", "--bounding-set=-all",
        *argv,
    ]  # fmt: skip


def _kvm_node(allocation: Allocation) -> Path:
    """A node of the hypervisor's own, so that it needs no group of the host's."""
    require_devices(allocation)
    node = allocation.directory / "kvm"
    if not node.exists():
        os.mknod(node, stat.S_IFCHR | 0o600, os.stat("/dev/kvm").st_rdev)
        os.chown(node, hypervisor_uid(allocation), hypervisor_uid(allocation))
    return node


def require_devices(allocation: Allocation) -> None:
    if os.statvfs(allocation.directory).f_flag & os.ST_NODEV:
        raise HostError(
            f"{allocation.home.path} is on a `nodev` file system, where a jailed hypervisor cannot open /dev/kvm.",
            "Set STOCKADE_HOME to a directory on another file system.",
        )
