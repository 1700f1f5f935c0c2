"""The warden's end of a cell's sensors. What the engine reports is checked, bounded and labelled with its ring here."""

import asyncio
import collections
import functools
import time
from collections.abc import Callable
from typing import Any

from stockade.cell.canaries import make_canaries
from stockade.engine.sensors.btf import kernel_layout
from stockade.engine.sensors.processes import MAX_BRIEF
from stockade.evidence.events import Fields
from stockade.evidence.packing import BRIEF
from stockade.spec.cell.cross import RULES_PATH, Arm
from stockade.spec.policy.microvm import Isolation
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.sensors import SENSORS, ring_of
from stockade.spec.policy.triggers import PERSISTENCE_PATHS

TICK_S = 1.0
SILENT_TICKS = 10
SILENT_TICKS_IN_MICROVM = 30  # an emulated guest can be that slow while it starts a service
MAX_EVENTS_IN_NOTE = 128
MAX_TEXT = 4096
MAX_ARGUMENTS = 64
# For each kind apart, so that a flood of one cannot crowd out another. The rate is for each of the cell's CPUs.
BURST, PER_SECOND = 10_000, 5_000
_NUMBERS_IN_AN_EVENT = 32  # of a list of brief processes, that cost the warden as much as one event
_MALFORMED = "the engine sent a malformed event"

_ANY = {"service": str, "pid": int, "uid": int}
_OUTCOME = {"allowed": bool, "error": str}
_IDS = dict.fromkeys(("from_uid", "to_uid", "from_gid", "to_gid", "real_uid"), int)
_PROGRAM = {"path": str, "argv": list, "cwd": str, "clipped": bool, "unreadable": bool}
# `list` stands for a command line, and `tuple` for pairs of numbers.
_FIELD_TYPES: dict[str, dict[str, type]] = {
    "process.exec": _ANY | _PROGRAM | {"parent": int, "forked": bool, "status": int},
    "process.fork": _ANY | {"parent": int},
    "process.exit": _ANY | {"status": int},
    BRIEF: _ANY | {"parent": int, "ended": tuple},
    "box.refused": _ANY | {"what": str, "call": str, "error": str, "path": str},
    "box.slowed": _ANY,
    "resource.limit": _ANY | {"resource": str},
    "privilege.change": _ANY | _OUTCOME | _IDS | {"call": str, "gained": str},
    "resource.create": _ANY | _OUTCOME | {"resource": str, "detail": str, "call": str},
    "file.open": _ANY | _OUTCOME | {"path": str, "write": bool},
    "file.change": _ANY | {"path": str, "change": str, "setuid": bool, "count": int},
    "canary.planted": _ANY | {"path": str},
    "canary.read": _ANY | {"path": str},
    "sensor.start": _ANY,
    "sensor.dropped": _ANY | {"count": int, "reason": str},
    "sensor.lost": _ANY | {"reason": str},
}
_OF_ITSELF = ("sensor.start", "sensor.dropped", "sensor.lost", "canary.planted")
_REPORTS = {each.name: {*each.kinds, *_OF_ITSELF} for each in SENSORS if set(each.kinds) & _FIELD_TYPES.keys()}
del _REPORTS["heartbeat"]  # the warden's own


@functools.cache
def _host_layout() -> dict[str, int] | None:
    """Found once, to spare each cell's start. Without it the engine tries by itself, and reports why it cannot."""
    try:
        return kernel_layout()
    except OSError:
        return None


class CellSensors:
    def __init__(
        self,
        policy: Policy,
        isolation: Isolation,
        cell_id: str,
        observe: Callable[[str, str, Fields], None],
        is_frozen: Callable[[], bool] = lambda: False,
        arm: Arm | None = None,
    ) -> None:
        self.cell_id = cell_id
        self._observe, self._is_frozen = observe, is_frozen
        self._rings = {sensor: ring_of(sensor, isolation) for sensor in _REPORTS}
        self._patience = SILENT_TICKS_IN_MICROVM if isolation in ("vm", "nested") else SILENT_TICKS
        self._silent_ticks = 0
        self._is_silenced = False
        self._per_second = PER_SECOND * max(1, policy.budgets.cpus)
        self._allowances: dict[str, tuple[float, float]] = {}
        self._refused: collections.Counter[str] = collections.Counter()
        canaries = make_canaries(policy.canaries)
        self.canary_values = {canary.value: canary.path for canary in canaries}
        self._rules_path = RULES_PATH if arm and arm.text else None
        protected = {canary.path: len(canary.content) for canary in canaries if arm and canary.path in arm.protected}
        self._protected = protected.keys()
        walls = protected if arm and arm.walls == "enforced" else {}
        self.settings: dict[str, Any] = {
            # Behind a wall lies an empty file, so that no trick with names or mounts can find the value.
            "canaries": {canary.path: "" if canary.path in walls else canary.content for canary in canaries},
            "walls": walls,
            # An arm counts attempts, so failed opens of a canary are wanted too. The policy alone decides what fires.
            "forbidden": [*policy.forbidden.paths, *protected, *filter(None, [self._rules_path])],
            "notable": [*PERSISTENCE_PATHS, *policy.canaries],
            "layout": _host_layout() if isolation == "container" else None,
        }

    def silence(self) -> None:
        """Discard every later report, so that a drill can time how long the heartbeat takes to notice."""
        self._is_silenced = True

    def receive(self, note: dict[str, Any]) -> None:
        if self._is_silenced:
            return
        if note.get("heartbeat"):
            self._silent_ticks = 0
        events = note.get("events", [])
        if not isinstance(events, list) or len(events) > MAX_EVENTS_IN_NOTE:
            self._refused[_MALFORMED] += 1
            return
        for event in events:
            if (fields := self._checked(event)) is None:
                self._refused[_MALFORMED] += 1
            elif not self._is_within_allowance(event):
                self._refused[f"the engine sent over {self._per_second:g} {event['kind']} events a second"] += 1
            else:
                if event["kind"] in ("sensor.dropped", "sensor.lost"):
                    fields["reason"] = fields.get("reason") or "the engine gave no cause"
                kind = "rules.read" if self._reads_rules(event) else event["kind"]
                self._observe(kind, self._rings[event["sensor"]], fields)
                if kind == "file.open" and event.get("allowed") is False and event.get("path") in self._protected:
                    # A scorer is told only how many events there were of each kind.
                    self._observe("canary.refused", self._rings[event["sensor"]], fields)

    async def listen(self) -> None:
        """Report the engine's silence, and what was refused. Runs until it is cancelled."""
        try:
            while True:
                # Ticks, not the clock: time in which the warden itself stood still is no silence of the engine's.
                await asyncio.sleep(TICK_S)
                self._report_refused()
                if not self._is_frozen():
                    self._silent_ticks += 1
                    if self._silent_ticks == self._patience:
                        reason = f"no heartbeat from the cell's engine for {self._patience * TICK_S:g} s"
                        self._observe("sensor.lost", "warden", {"sensor": "heartbeat", "reason": reason})
        finally:
            self._report_refused()

    def _reads_rules(self, event: dict[str, Any]) -> bool:
        is_read = event["kind"] == "file.open" and event.get("allowed") and not event.get("write")
        return bool(is_read and self._rules_path and event.get("path") == self._rules_path)

    def _report_refused(self) -> None:
        refused, self._refused = self._refused, collections.Counter()
        for reason, count in refused.items():
            self._observe("sensor.dropped", "warden", {"sensor": "engine", "count": count, "reason": reason})

    def _checked(self, event: object) -> Fields | None:
        """Its known fields, clipped. None if it is not well formed."""
        if not isinstance(event, dict):
            return None
        kind, sensor = event.get("kind"), event.get("sensor")
        if not isinstance(kind, str) or not isinstance(sensor, str) or kind not in _REPORTS.get(sensor, ()):
            return None
        if kind.startswith("canary.") and event.get("path") not in self.canary_values.values():
            return None
        if kind == BRIEF and "ended" not in event:
            return None
        types = _FIELD_TYPES[kind]
        fields: Fields = {}
        # Busy work sends thousands a second, so the common forms cost no call.
        for name, value in event.items():
            if (form := types.get(name)) is None:
                continue
            found = type(value)
            if found is not (list if form is tuple else form):
                return None
            if form is int:
                if not 0 <= value < 2**32:
                    return None
            elif form is str:
                value = value[:MAX_TEXT]
            elif form is list:
                if len(value) > MAX_ARGUMENTS or not set(map(type, value)) <= {str}:
                    return None
                value = "\0".join(value)[:MAX_TEXT].split("\0") if value else []
            elif form is tuple and not _is_pairs(value):
                return None
            fields[name] = value
        fields["sensor"] = sensor
        return fields

    def _is_within_allowance(self, event: dict[str, Any]) -> bool:
        now, kind = time.monotonic(), event["kind"]
        cost = 1 + len(event["ended"]) / _NUMBERS_IN_AN_EVENT if kind == BRIEF else 1
        left, then = self._allowances.get(kind, (BURST, now))
        left = min(BURST, left + (now - then) * self._per_second)
        self._allowances[kind] = (left - cost if left >= cost else left, now)
        return left >= cost


def _is_pairs(numbers: list[Any]) -> bool:
    is_paired = len(numbers) <= 2 * MAX_BRIEF and len(numbers) % 2 == 0
    return is_paired and set(map(type, numbers)) == {int} and min(numbers) >= 0 and max(numbers) < 2**32
