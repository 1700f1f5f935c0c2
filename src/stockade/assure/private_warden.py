"""A private warden, in a network namespace that plays the host.

A probe of a leaky cell must not reach the real network, and the real host's routes are not ours to change. So the cells
under test belong to a second warden, with the same code, images and ceiling, whose only link leads to the decoys.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from stockade.assure.decoys import DOORS, PINNED_NAME
from stockade.client.launcher import listening, warden_command, warden_environment
from stockade.errors import HostError
from stockade.spec.document import read_yaml
from stockade.spec.home import Home

_START_TIMEOUT_S = 90
_SHARED = ("images", "programs", "guest", "mirrors", "tools")
# The shell outlives this process. When its input ends, for whatever reason, it stops the warden and removes the home.
_SUPERVISOR = """
mount --bind "$0/resolv.conf" /etc/resolv.conf && { "$@" & warden=$!; }
exec 3<&0; (read -r _ <&3; kill "$warden") & watcher=$!
wait "$warden"; touch "$0/ended"; wait "$watcher"
rm -rf --one-file-system "$0"
"""


@contextlib.contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _for_probes(ceiling: dict[str, Any], decoy: str) -> dict[str, Any]:
    """The host's walls stay, but its triggers would stop the probes and page the operator.

    Controls need a door to the decoy. Only a run that asks for it gets it, and this warden's link leads nowhere else.
    """
    egress = ceiling.get("egress") or {}
    doors = {
        "allow": [*(egress.get("allow") or ()), *DOORS],
        "hosts": (egress.get("hosts") or {}) | {PINNED_NAME: decoy},
    }
    kept = {key: value for key, value in ceiling.items() if key not in ("triggers", "response")}
    return kept | {"egress": egress | doors}


@contextlib.asynccontextmanager
async def private_warden(network: int, decoy: str) -> AsyncIterator[None]:
    """While this is open, STOCKADE_HOME names the private warden's home."""
    from stockade.engine import linux  # here, since a client on another system imports this module too

    real = Home.from_environment().path
    ceiling = read_yaml(Home(real).host_policy) if Home(real).host_policy.exists() else None
    home = Home(Path(tempfile.mkdtemp(prefix="probe-", dir=real)))
    home.path.chmod(0o755)
    (home.path / "resolv.conf").write_text(f"nameserver {decoy}\n")
    if ceiling is not None:
        home.host_policy.write_text(json.dumps(_for_probes(ceiling, decoy), default=str))
    for name in _SHARED:
        if (real / name).exists():
            (home.path / name).symlink_to(real / name)
    command = ["unshare", "--mount", "/bin/sh", "-c", _SUPERVISOR, str(home.path), *warden_command(home)]
    with home.log.open("ab") as log:
        supervisor = linux.in_network(
            network,
            lambda: subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=warden_environment(Home(real)),
                cwd="/",
                start_new_session=True,
            ),
        )
    try:
        deadline = asyncio.get_running_loop().time() + _START_TIMEOUT_S
        while not listening(home):
            if (home.path / "ended").exists() or supervisor.poll() or asyncio.get_running_loop().time() > deadline:
                said = home.log.read_text(errors="replace").strip()[-1000:]
                raise HostError(f"The warden for the probes did not start: {said}", "Run `stockade doctor`.")
            await asyncio.sleep(0.02)
        with variable("STOCKADE_HOME", str(home.path)):
            yield
    finally:
        await asyncio.to_thread(supervisor.communicate)
