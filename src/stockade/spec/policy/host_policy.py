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


def refuse_roots_keys(policy: Policy, home: Home) -> None:
    """For any user but root. The warden is root, and must not become their way to reach any address."""
    host = read_host_policy(home) or Policy()
    for key in ("webhook", "syslog"):
        if getattr(policy.response, key) not in (None, getattr(host.response, key)):
            fix = f"Remove it from the run's policy, and have root put it in {home.host_policy}."
            raise InputError(f"Only root may set `response.{key}`.", fix)
    for own, permitted in ((policy.egress, host.egress), (policy.build.egress, host.build.egress)):
        if pins := [name for name, address in own.hosts.items() if permitted.hosts.get(name) != address]:
            fix = f"Have root put the pin in {home.host_policy}."
            raise InputError(f"Only root may pin {pins[0]} to an address.", fix)
