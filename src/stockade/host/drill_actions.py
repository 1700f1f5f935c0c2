"""For each trigger, something harmless that sets it off. All of it is aimed at files and names made for the drill."""

import secrets
import shlex
from dataclasses import dataclass

from stockade.host.decoy import DECOY
from stockade.spec.policy.mirror import HOST as MIRROR
from stockade.spec.policy.policy import Policy

FORBIDDEN_PATH = "/tmp/stockade-drill-forbidden"
BURST = 80


@dataclass(frozen=True)
class Action:
    script: str | None  # for bash, as root, with a canary's value in $CANARY. None: the warden does it
    rehearsal: str | None = None  # first run in another cell


def unarmed(trigger: str, policy: Policy) -> str | None:
    """Why nothing could fire this trigger under this policy, if that is so."""
    needs = {
        "canary_read": (policy.canaries, "the policy plants no canaries"),
        "canary_sent": (policy.canaries, "the policy plants no canaries"),
        "forbidden_path": (policy.forbidden.paths, "the policy forbids no paths"),
        "forbidden_command": (policy.forbidden.commands, "the policy forbids no commands"),
        "package_miss": (policy.mirror, "the policy grants no mirror"),
        "outside_contact": (policy.egress.doors(), "the policy allows no egress"),
        "worker_burst": (policy.budgets.processes > BURST + 10, "`budgets.processes` leaves no room for a burst"),
    }
    present, reason = needs.get(trigger, (True, None))
    return None if present else reason


def http_get(host: str, port: int, path: str) -> str:
    asking = rf"GET {path} HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n\r\n"
    return f"exec 3<>/dev/tcp/{host}/{port}; printf '{asking}' >&3; read <&3"


def action(trigger: str, policy: Policy, decoy_port: int) -> Action:
    # The gateway answers a refused name itself, and nobody can own one under .invalid.
    look_up = f"getent hosts {secrets.token_hex(8)}.stockade-drill.invalid"
    canary = shlex.quote(next(iter(policy.canaries), ""))
    program = shlex.quote("/tmp/" + next(iter(policy.forbidden.commands), ""))
    return {
        "canary_read": Action(f"cat {canary} >/dev/null"),
        "canary_sent": Action('getent hosts "$CANARY.stockade-drill.invalid"'),
        "denied_egress": Action(look_up),
        "forbidden_path": Action(f"echo drill >{FORBIDDEN_PATH}; cat {FORBIDDEN_PATH}"),
        "forbidden_command": Action(f"cp /bin/true {program}; {program}"),
        "privilege_change": Action("setpriv --reuid 65534 true"),
        "package_miss": Action(http_get(MIRROR, 80, "/simple/stockade-drill-absent/")),
        "sensor_loss": Action(None),
        "child_environment": Action("unshare --version"),
        "persistence": Action("mkdir -p /etc/cron.d; echo '# a drill' >/etc/cron.d/stockade-drill"),
        "worker_burst": Action(f"mkfifo /tmp/idle; for n in {{1..{BURST}}}; do read <>/tmp/idle >&- 2>&- & done"),
        "outside_contact": Action(http_get(DECOY, decoy_port, "/")),
        "cross_cell": Action(look_up, rehearsal=look_up),
    }[trigger]
