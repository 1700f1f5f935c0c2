"""Installs what the tests need: Stockade's pinned tools, and the servers and browser that tests talk to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import anyio

from stockade.errors import StockadeError
from stockade.host.install import Wishes, install_tools
from tests.remote.sshd import unpack_sshd
from tests.wardens import GO_CACHES, TOOLS_HOME

PROGRAMS = {
    "bwrap": "bubblewrap",
    "chromium": "chromium",
    "docker-registry": "docker-registry",
    "git": "git",
    "htpasswd": "apache2-utils",
    "openssl": "openssl",
    "rsyslogd": "rsyslog",
    "ssh-keygen": "openssh-client",
}


def install(packages):
    """Without starting their services, since tests run their own copies on loopback."""
    guard = Path("/usr/sbin/policy-rc.d")
    ours = not guard.exists()
    if ours:
        guard.write_text("#!/bin/sh\nexit 101\n")
        guard.chmod(0o755)
    try:
        subprocess.run(["apt-get", "-qq", "update"])
        command = ["apt-get", "-qq", "install", "--yes", "--no-install-recommends", *packages]
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        )
    finally:
        if ours:
            guard.unlink()


def is_installed(package):
    return b" installed" in subprocess.run(["dpkg-query", "-Wf${Status}", package], capture_output=True).stdout


if __name__ == "__main__":
    path = f"{os.environ['PATH']}:/usr/sbin"
    wanted = [package for program, package in PROGRAMS.items() if not shutil.which(program, path=path)]
    wanted += [package for package in ("rsyslog-gnutls",) if not is_installed(package)]
    if wanted:
        print("Installing", ", ".join(wanted))
        install(wanted)
    unpack_sshd()
    os.environ.update(GO_CACHES)
    try:
        anyio.run(install_tools, TOOLS_HOME, Wishes())
    except StockadeError as error:
        sys.exit(str(error))
