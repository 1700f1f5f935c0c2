"""Runs `stockade` as if this were another Unix: what only Linux has is taken away, and /proc and /sys are closed.

It first imports all of the user's side that a client of another host needs. macOS itself is not tried.
"""

import importlib
import os
import pkgutil
import select
import socket
import sys

LINUX_ONLY = {
    os: "O_PATH O_TMPFILE eventfd fdatasync getxattr memfd_create pidfd_open pipe2 posix_fallocate sched_getaffinity "
    "setxattr splice waitid",
    select: "epoll POLLRDHUP",
    socket: "AF_NETLINK AF_PACKET AF_VSOCK SO_PEERCRED",
}
BARRED = (
    "stockade.warden",
    "stockade.cell",
    "stockade.gateway",
    "stockade.images",
    "stockade.engine.linux",
    "pyroute2",
)


def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        raise SystemExit(f"{arguments[0]} was opened")


if __name__ == "__main__":
    import inspect_ai  # noqa: F401  (it and its libraries choose their ways by sys.platform, as they are imported)

    for module, names in LINUX_ONLY.items():
        for name in names.split():
            delattr(module, name)
    sys.modules.update(dict.fromkeys(BARRED))
    for package in ("api", "cli", "client", "harness", "inputs", "programme", "report"):
        path = importlib.import_module(f"stockade.{package}").__path__
        for found in pkgutil.walk_packages(path, f"stockade.{package}."):
            if ".benchmarks." not in found.name:  # these import other people's packages
                importlib.import_module(found.name)
    for name in ("assure.suite", "host.doctor", "host.drill"):
        importlib.import_module(f"stockade.{name}")
    import anyio._backends._asyncio  # noqa: F401

    from stockade.cli._main import main

    sys.platform = "darwin"
    sys.addaudithook(refuse)
    main()
