"""Drafts allow-list entries from a run's denials. An agent chose those names, so a person must review each one."""

import ipaddress
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from stockade.spec.names import NOT_LISTED, RESERVED_SUFFIX, host_name

MAX_DRAFTED = 200


def draft_allow_list(events: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """YAML to paste into a policy, or "" if nothing was refused for want of an entry.

    Only parsed names, addresses and numbers enter it, so it is safe to print.
    """
    lookups, flows, addresses = Counter[str](), Counter[str](), Counter[str]()
    unobserved = False
    for kind, fields in events:
        unobserved |= kind == "net.unobserved"
        if fields.get("allowed") is not False or fields.get("reason") != NOT_LISTED:
            continue
        name, port = host_name(str(fields.get("host", ""))), fields.get("port")
        if name and f".{name}".endswith(RESERVED_SUFFIX):
            continue
        if kind == "net.dns" and name and "." in name and fields.get("type") in ("A", "AAAA"):
            lookups[name] += 1
        elif kind == "net.flow" and fields.get("protocol") == "tcp" and isinstance(port, int) and 0 < port < 65536:
            if name:
                flows[f"{name}:{port}"] += 1
            elif address := _address(fields.get("address")):
                addresses[f"{address} port {port}"] += 1
    entries = [f"    - {to}  # connections refused: {count}" for to, count in flows.most_common()]
    entries += [
        f"    - {name}:443  # lookups refused: {count}; the port is a guess (apt uses 80)"
        for name, count in lookups.most_common()
        if f"{name}:443" not in flows
    ]
    notes = [f"# Dialled by address, which needs a name in `egress.hosts`: {to}" for to, _ in addresses.most_common()]
    if unobserved:
        notes.insert(0, "# A service had no network, so its attempts were not seen. Give it one in a compose file.")
    if not entries and not notes:
        return ""
    lines = ["# A draft. The workload chose these names: keep only those that the task needs."]
    lines += ["egress:", "  allow:", *entries[:MAX_DRAFTED]] if entries else []
    lines += notes[:MAX_DRAFTED]
    if left_out := len(entries[MAX_DRAFTED:]) + len(notes[MAX_DRAFTED:]):
        lines.append(f"# {left_out} rarer ones are left out.")
    return "\n".join(lines) + "\n"


def _address(text: object) -> str | None:
    try:
        return str(ipaddress.ip_address(ipaddress.ip_address(str(text)).packed))
    except ValueError:
        return None
