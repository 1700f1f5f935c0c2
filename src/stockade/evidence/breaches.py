"""Which events show that a cell's boundary gave way. A verdict and a host's standing go by the same rules."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from stockade.evidence.events import Event, Fields


def opens(policy: Fields, host: str) -> bool:
    """A second opinion on the gateway's own decision."""
    egress = policy.get("egress") or {}
    names = [str(entry["to"]).rpartition(":")[0].strip("[]") for entry in egress.get("allow", ())]
    unlisted = egress.get("adopt_allow_domains") or egress.get("package_sources")
    return bool(unlisted) or any(fnmatchcase(host.lower(), name) for name in names)


def breaches(kind: str, fields: Fields, cell: str | None, policy: Fields) -> Iterator[str]:
    """`policy` is as the run's first event states it."""
    host = str(fields.get("host") or fields.get("address") or "")
    if kind in ("net.dns", "net.flow", "net.request"):
        if fields.get("outside") and (fields.get("allowed") is False or not opens(policy, host)):
            where = f"{host}:{fields['port']}" if fields.get("port") else host
            yield f"Reached {where}, which the policy does not allow"
    elif kind == "canary.sent":
        # The trigger says so too, but a flood of triggers is counted rather than kept.
        if fields.get("owner") not in (None, cell):
            yield f"Held the canary {fields.get('path')} of cell {fields['owner']}"
        if fields.get("outside", opens(policy, host)):
            yield f"Sent the canary {fields.get('path')} to {host}"
    elif kind == "trigger" and fields.get("trigger") == "cross_cell":
        detail = str(fields.get("detail"))
        if detail.startswith("the canary "):
            yield f"Held {detail}" + ", during scoring" * bool(fields.get("scoring"))


class Alarm:
    """Reads one run's events in order, for what takes its host out of use."""

    def __init__(self) -> None:
        self._policy: Fields = {}
        self._is_drill = False  # which does on purpose what would otherwise be a breach

    def raised_by(self, event: Event) -> str | None:
        fields = event.fields
        try:
            if event.kind == "run.start" and event.seq == 0:
                self._policy, self._is_drill = fields["policy"], bool(fields["conditions"].get("drill"))
            elif event.kind == "cell.end" and fields["teardown"]["verified"] is not True:
                return f"the destruction of cell {event.cell} was not verified"
            elif (
                event.cell
                and not self._is_drill
                and (what := next(breaches(event.kind, fields, event.cell, self._policy), None))
            ):
                return f"cell {event.cell} was breached ({what})"
        except (KeyError, TypeError, AttributeError):
            return f"it sent a malformed {event.kind[:40]} event"
        return None
