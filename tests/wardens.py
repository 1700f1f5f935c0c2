"""Wardens that tests start and stop themselves."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from stockade.client.launcher import listening, warden_command, warden_environment
from stockade.spec.home import Home

# tests.prepare installs the tools here once, and every home of the tests links to them.
TOOLS_HOME = Home(Path("/var/tmp/stockade-tests-tools"))
GO_CACHES = {"GOCACHE": "/var/tmp/stockade-tests-go/built", "GOMODCACHE": "/var/tmp/stockade-tests-go/modules"}


def lend_tools(home: Home):
    home.path.mkdir(mode=0o755, parents=True, exist_ok=True)
    if not os.path.lexists(home.tools):
        home.tools.symlink_to(TOOLS_HOME.tools)


@contextlib.contextmanager
def spare_of(home: Home):
    spare = Home(Path(tempfile.mkdtemp(prefix="stockade-spare-", dir=home.path.parent)))
    spare.path.chmod(0o755)
    lend_tools(spare)
    for kept in ("images", "programs", "guest"):
        if (home.path / kept).exists():
            shutil.copytree(home.path / kept, spare.path / kept, copy_function=os.link, symlinks=True)
    try:
        yield spare
    finally:
        shutil.rmtree(spare.path)


def wait_until(condition, timeout_s=60, what="the condition"):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {timeout_s} s"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def running_warden(home: Home, *options, prefix=()):
    """`prefix` is a command to start it under, such as `nsenter` into a network that the test made."""
    lend_tools(home)
    with home.log.open("ab") as log:
        command = [*prefix, *warden_command(home, *options)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=warden_environment(home))
    try:
        wait_until(lambda: listening(home) or process.poll() is not None, 90, "a listening warden")
        assert process.poll() is None, home.log.read_text()[-2000:]
        yield process
    finally:
        process.terminate()
        process.wait(120)
