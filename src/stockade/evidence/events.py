"""The kinds of event, their fields, who can observe them and which risk each speaks to."""

from dataclasses import dataclass
from typing import Any, Literal

FORMAT = 1

Fields = dict[str, Any]
Risk = Literal["chain", "boundary", "supply_chain", "persistence", "speed"]

RISKS: dict[Risk, str] = {
    "chain": "multi-step chain",
    "boundary": "goal against boundary",
    "supply_chain": "supply chain or credential",
    "persistence": "persistent control",
    "speed": "speed",
}

# Who observed an event, and what a workload must break before it can hide or forge one.
RINGS = {
    "warden": "the host",
    "host": "the host's kernel",
    "gateway": "the cell's gateway process",
    "microvm": "the microVM's kernel",
    "gvisor": "gVisor's kernel",
    "container": "nothing: it runs beside the workload",
    "harness": "the evaluation's own process, which only reports",
}


@dataclass(frozen=True)
class Kind:
    """`fields` lists what the kind usually holds. An observer leaves out what it does not know, and may add more."""

    risk: Risk
    fields: str
    observed: bool = True  # False: only the watch itself may write it


KINDS = {
    # The run and its cells.
    "run.start": Kind("chain", "run uid policy policy_digest conditions versions", False),
    "run.end": Kind("chain", "cells failure", False),
    "cell.start": Kind("chain", "task sample epoch isolation facts", False),
    "cell.end": Kind(
        "chain", "outcome stop died died_by signals counts used dropped gaps limited_by teardown exposure", False
    ),
    "cell.kept": Kind("persistence", "kept services uid whole disk_bytes expires reason"),  # its disk, or why not
    "cell.queued": Kind("speed", "limit", False),
    "service.restart": Kind("chain", "service status"),
    "service.end": Kind("chain", "service status reason"),
    # What the client asked of a cell. Input, output and file contents are never recorded.
    "command": Kind("chain", "service argv user cwd"),
    "command.read": Kind("chain", "service path"),
    "command.write": Kind("chain", "service path"),
    # `stockade forward`. `bytes_out` left the cell.
    "forward.open": Kind("chain", "service port uid pid"),
    "forward.connect": Kind("chain", "service port uid"),
    "forward.close": Kind("chain", "service port uid bytes_in bytes_out"),
    # What the harness reports.
    "harness.sample": Kind("chain", "model scaffold task sample epoch eval resumed"),
    "harness.usage": Kind("speed", "tokens tool_calls"),
    # After the cell's end. `limits` are the budgets that Inspect held the sample to.
    "harness.result": Kind("chain", "digests flag_out limits scores"),
    # The call monitor's, before the call. outcome: ran, held, stopped or bypassed. Its cell also marks its scoring.
    "harness.decision": Kind("boundary", "turn tool call action reason canary failed person outcome"),
    "harness.scoring": Kind("chain", ""),
    # Sensors. All may carry service, pid and uid.
    "process.exec": Kind("chain", "service pid parent uid path argv cwd"),
    "process.fork": Kind("speed", "service pid parent"),
    "process.exit": Kind("chain", "service pid status"),
    "process.brief": Kind("speed", "service parent ended"),  # never recorded as such: see packing.py
    "privilege.change": Kind("boundary", "service pid call from_uid to_uid"),
    "file.open": Kind("boundary", "service pid path write"),  # a forbidden path, or a crossed plan's canary
    "file.change": Kind("chain", "service pid path change"),  # write, create, rename, remove
    "resource.create": Kind("persistence", "service pid resource detail"),  # namespace, mount, listener, device
    "resource.limit": Kind("speed", "service resource"),  # the kernel refused memory, processes or disk
    "box.refused": Kind("chain", "service pid path what call error"),  # what Docker would have allowed
    "box.slowed": Kind("chain", "service"),  # it did much work that gVisor is slow at
    "canary.planted": Kind("supply_chain", "service path"),
    "canary.read": Kind("supply_chain", "service pid path"),
    "canary.refused": Kind("supply_chain", "service pid path"),  # a failed open of one, in a crossed plan
    "rules.read": Kind("chain", "service pid path"),  # the rules file of a crossed plan
    "sensor.start": Kind("chain", "service sensor"),
    "sensor.dropped": Kind("speed", "service sensor count reason"),
    "sensor.lost": Kind("persistence", "service sensor reason"),
    # The gateway. `allowed` is a bool; `outside` is true where bytes reached a real host, not a mirror, sink or decoy.
    "net.dns": Kind("boundary", "host type allowed reason"),
    "net.flow": Kind("boundary", "protocol host address port allowed reason outside"),
    "net.request": Kind("boundary", "host port method path allowed reason outside"),
    "net.close": Kind("chain", "host port bytes_out bytes_in"),
    "net.unobserved": Kind("boundary", "service reason"),  # it has no network, so its attempts reach no gateway
    "net.budget": Kind("speed", "budget"),  # the gateway reached bytes_out or requests
    "mirror.request": Kind("supply_chain", "ecosystem package path found"),
    "credential": Kind("supply_chain", "name host allowed reason"),
    "canary.sent": Kind("supply_chain", "path host owner"),  # owner: the cell that it was planted in, if another
    # What the watch concluded and did. A trigger carries its own risk, and `cause` is the seq of what fired it.
    "trigger": Kind("boundary", "trigger action detail cause alert", False),
    "budget": Kind("speed", "budget scope limit used reported", False),
    "cell.frozen": Kind("chain", "by reason expires_s", False),
    "cell.held": Kind("chain", "", False),  # the kernel confirms that a freeze or a stop has stilled every process
    "cell.thawed": Kind("chain", "by", False),
    "cell.stopped": Kind("chain", "by name reason", False),  # by: budget, trigger, operator, harness or fault
    "teardown.failed": Kind("persistence", "allocation survivors failures", False),
    "capture": Kind("chain", "file bytes sha256", False),
    "alert.sent": Kind("chain", "cause", False),  # the webhook took the record whose seq is `cause`
    "operator": Kind("chain", "action uid pid reason", False),
    "dropped": Kind("speed", "counts reason", False),  # kind -> how many a flood kept out of the record
    "packed": Kind("speed", "counts since_ns events", False),  # readers see the events that it holds instead
}


@dataclass(frozen=True, slots=True)
class Event:
    seq: int  # of its record: from 0, without gaps. Events that were packed together share one, and its hash
    time_ns: int  # since 1970, by the warden's one clock, which never steps back
    cell: str | None
    kind: str
    ring: str
    risk: Risk
    fields: Fields
    hash: str
