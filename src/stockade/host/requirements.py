"""What the host itself must give, since Stockade cannot bring it."""

import errno
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from stockade.engine import cgroups
from stockade.spec.home import Home
from stockade.tools.tree import MACHINE, Tree

_OLDEST_KERNEL = (5, 19)  # for overlays on id-mapped mounts
_FILE_SYSTEMS = ("erofs", "overlay", "ext4")
_FSOPEN = 430
_MODULES = "On Ubuntu, install linux-modules-extra-$(uname -r), and on Fedora and its kin, kernel-modules-extra."


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str | None = None


def _check(name: str, detail: str, fault: str | None, fix: str) -> Check:
    return Check(name, False, fault, fix) if fault else Check(name, True, detail)


def requirements(home: Home) -> list[Check]:
    if sys.platform != "linux":
        fix = "Cells need Linux. `report`, `audit` and `select` work here."
        return [Check("kernel", False, platform.system(), fix)]
    return [_kernel(), _processor(), _cgroups(), _loop_devices(), _file_systems(), _user_namespaces(), _home(home)]


def _kernel() -> Check:
    release = platform.release()
    is_old = tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_KERNEL
    fix = "Use Linux 5.19 or later. On Ubuntu 22.04, install linux-generic-hwe-22.04 and restart."
    return _check("kernel", release, f"Linux {release} is too old." if is_old else None, fix)


def _processor() -> Check:
    fault = None if MACHINE in ("x86_64", "aarch64") else f"gVisor does not run on {MACHINE}."
    return _check("processor", MACHINE, fault, "Use x86-64 or 64-bit Arm.")


def _cgroups() -> Check:
    absent, version = cgroups.missing_controllers(), f"v{cgroups.version()}"
    fault = f"cgroup {version} lacks {', '.join(absent)}." if absent else None
    return _check("cgroups", version, fault, "Enable those controllers at boot.")


def _loop_devices() -> Check:
    fault = None if os.path.exists("/dev/loop-control") else "There is no /dev/loop-control."
    return _check("loop devices", "present", fault, "Run `sudo modprobe loop`.")


def _file_systems() -> Check:
    absent = [name for name in _FILE_SYSTEMS if lacks_file_system(name)]
    fault = f"This kernel has no {' and no '.join(absent)} file system, which cells need." if absent else None
    return _check("file systems", ", ".join(_FILE_SYSTEMS), fault, f"Install or allow its module. {_MODULES}")


def lacks_file_system(name: str) -> bool:
    """Asking has the kernel load the module. It answers only root; for others, a real cell shows it."""
    from stockade.engine import linux  # here, since a client on another system imports this module too

    try:
        os.close(linux.checked(linux.libc.syscall(_FSOPEN, name.encode(), 0), "fsopen"))
    except OSError as error:
        return error.errno == errno.ENODEV
    return False


def bridge_rules(tree: Tree) -> Check:
    """Tried, by root, in a network namespace of its own."""
    rules = b"table bridge trial { chain trial { type filter hook input priority filter; }; }"
    done = subprocess.run([*tree.inside(), "nft", "-f", "-"], input=rules, capture_output=True)
    fault = f"This kernel takes no nftables rules for a bridge: {done.stderr.decode()}" if done.returncode else None
    return _check(
        "nftables", "present", fault, "Use a kernel with CONFIG_NF_TABLES_BRIDGE, and allow nf_tables to load."
    )


def _user_namespaces() -> Check:
    limit = Path("/proc/sys/user/max_user_namespaces")
    fault = None if limit.exists() and int(limit.read_text()) else "This kernel makes no user namespaces."
    return _check("user namespaces", "allowed", fault, "Set the sysctl user.max_user_namespaces above 0.")


def _home(home: Home) -> Check:
    nearest = next(folder for folder in (home.path, *home.path.parents) if os.path.exists(folder))
    fault = None
    if not nearest.is_dir():
        fault = f"{nearest} is not a folder."
    elif os.statvfs(nearest).f_flag & os.ST_NOEXEC:
        fault = f"{home.path} is on a `noexec` file system, where the tools cannot run."
    elif re.search("[:;$]", f"{home.path}{home.path.resolve()}"):
        fault = f"{home.path} has `:`, `;` or `$` in its path, which a search path cannot hold."
    elif home.path.resolve().parts[1:2] in (("usr",), ("etc",)):
        fault = f"{home.path} lies in /usr or /etc, which the tools replace with their own."
    elif nearest == home.path and (nearest.stat().st_uid or nearest.stat().st_mode & 0o022):
        fault = f"{home.path} can be written by others than root."
    return _check("home", str(home.path), fault, "Set STOCKADE_HOME to another folder, which only root can write.")
