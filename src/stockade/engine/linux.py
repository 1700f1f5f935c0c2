"""The system calls that the standard library lacks."""

import contextlib
import ctypes
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

CLONE_FS, CLONE_NEWNS, CLONE_NEWNET = 0x200, 0x20000, 0x40000000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_NOATIME, MS_BIND = 1, 2, 4, 8, 1024, 4096
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_PR_SET_CHILD_SUBREAPER = 36
_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOUNT_ATTR_IDMAP = 1, 4, 0x100000
_RESOLVE_NO_MAGICLINKS, _RESOLVE_IN_ROOT = 0x02, 0x10
# Calls this new have the same number on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _OPENAT2, _PIDFD_GETFD, _MOUNT_SETATTR = 428, 429, 437, 438, 442

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, action: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{action}: {os.strerror(code)}")
    return result


def syscall(action: str, number: int, *arguments: int | bytes) -> int:
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments)]
    return checked(libc.syscall(*wide), action)


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = libc.mount(
        os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    )
    checked(result, f"mount {kind or source} on {target}")


def unmount(target: str | Path) -> None:
    checked(libc.umount2(os.fsencode(target), _MNT_DETACH | _UMOUNT_NOFOLLOW), f"unmount {target}")


@contextlib.contextmanager
def _second_mount(source: Path, purpose: str, attributes: int, user_namespace: int = 0) -> Iterator[int]:
    """A mount of `source` that is attached nowhere yet."""
    tree = syscall("open_tree", _OPEN_TREE, _AT_FDCWD, bytes(source), _OPEN_TREE_CLONE | os.O_CLOEXEC)
    try:
        change = struct.pack("4Q", attributes, 0, 0, user_namespace)
        syscall(f"{purpose} (needs Linux 5.19)", _MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, change, len(change))
        yield tree
    finally:
        os.close(tree)


def bind_with_ids(source: Path, target: Path, user_namespace: int) -> None:
    """Show `source` at `target` with its owners shifted into a user namespace, copying nothing."""
    with _second_mount(source, "id-mapped mount", _MOUNT_ATTR_IDMAP, user_namespace) as tree:
        syscall("move_mount", _MOVE_MOUNT, tree, b"", _AT_FDCWD, bytes(target), _MOVE_MOUNT_F_EMPTY_PATH)


def borrow(process: int, descriptor: int) -> int:
    """A copy of another process's descriptor. `process` is a pidfd."""
    return syscall("pidfd_getfd", _PIDFD_GETFD, process, descriptor, 0)


def open_inside(root: Path, path: str, flags: int) -> int:
    """Open `path` as though `root` were /, so that no link leads out of it."""
    directory = os.open(root, os.O_PATH | os.O_DIRECTORY)
    try:
        how = struct.pack("3Q", flags | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
        return syscall(f"open {path}", _OPENAT2, directory, os.fsencode(path), how, len(how))
    finally:
        os.close(directory)


def adopt_orphans() -> None:
    checked(libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "prctl")


def in_background(function: Callable[[], T]) -> Callable[[], T]:
    """Returns what waits for the result. concurrent.futures would cost each engine the import of logging."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    def result() -> T:
        thread.join()
        if errors:
            raise errors[0]
        return results[0]

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return result


def in_own_thread(function: Callable[[], T]) -> T:
    """Roots and namespaces belong to a thread, so a throwaway one can change them and leave the process as it was."""
    return in_background(function)()


class _ImportGuard(threading.local):
    """First among Python's finders, it refuses a chrooted thread every module that would come from a file."""

    is_chrooted = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self.is_chrooted and name not in sys.builtin_module_names:
            raise ModuleNotFoundError(f"{name} would be imported from a guest's files", name=name)


_import_guard = _ImportGuard()


def chrooted(root: Path, function: Callable[[], T]) -> T:
    """Call `function` with `root` as /. Python imports nothing from there, and the kernel runs nothing from there."""
    if sys.meta_path[0] is not _import_guard:
        sys.meta_path.insert(0, _import_guard)

    def confined(tree: int) -> T:
        _import_guard.is_chrooted = True
        checked(libc.unshare(CLONE_FS), "unshare")
        os.fchdir(tree)
        os.chroot(".")
        return function()

    with _second_mount(root, "noexec mount", MS_NOEXEC | MS_NODEV | MS_NOSUID) as tree:
        return in_own_thread(lambda: confined(tree))


def in_network(namespace: int, function: Callable[[], T]) -> T:
    """Call `function` in a network namespace. Sockets that it opens and processes that it starts stay there."""

    def entered() -> T:
        checked(libc.setns(namespace, CLONE_NEWNET), "setns")
        return function()

    return in_own_thread(entered)


def new_network() -> int:
    """An empty network namespace. It has no name, so it goes when its descriptor and its last user do."""

    def made() -> int:
        checked(libc.unshare(CLONE_NEWNET), "unshare")
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    return in_own_thread(made)
