"""Reads the host's policy, which is the ceiling for every run."""

import os

from stockade.errors import HostError, InputError
from stockade.spec.document import parse, read_yaml
from stockade.spec.home import Home
from stockade.spec.policy.policy import Policy


def read_host_policy(home: Home) -> Policy | None:
    """None only where nothing has that name. Whatever else is amiss refuses the run, or it would have no ceiling."""
    path = home.host_policy
    if not os.path.lexists(path):
        return None
    if not path.exists():
        raise HostError(f"{path} is a link that leads nowhere.", "Restore the file that it names, or remove the link.")
    if path.stat().st_uid != 0 or path.stat().st_mode & 0o022:
        fix = f"Run `sudo chown root {path} && sudo chmod 644 {path}`."
        raise HostError(f"{path} can be written by others than root.", fix)
    stated = read_yaml(path)
    if "containment" in stated:
        raise InputError(f"{path} is a plan, not a policy.", "Keep only what stands under `containment.policy`.")
    return parse(Policy, stated, path)
