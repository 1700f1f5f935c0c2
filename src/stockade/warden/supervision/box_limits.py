"""Where the box, and not the task, said no to a cell. A failure after any of these may not be the model's."""

import contextlib
import ipaddress
from collections import Counter
from collections.abc import Iterable

from stockade.engine.sensors.refusals import CORE_DUMP
from stockade.engine.sensors.slowness import NOTABLE_S
from stockade.evidence.events import Fields
from stockade.evidence.minimise import minimise
from stockade.spec.cell.cell import Service
from stockade.spec.names import RESERVED_SUFFIX, host_name
from stockade.spec.policy.budgets import Budgets
from stockade.spec.quantities import show_size

MAX_OF_A_KIND = 8
# The task's own network said no, or the cell had already been stopped.
_NOT_THE_BOX = ("sent from an internal network", "egress was closed", "credentials were revoked")
# No resolver on the internet knows these, so under Docker they fail too.
_LOCAL_NAMES = (RESERVED_SUFFIX, ".arpa", ".local", ".localhost", ".localdomain", ".internal", ".invalid", ".lan")


class BoxLimits:
    def __init__(self, budgets: Budgets, services: Iterable[Service]) -> None:
        self._budgets, self._services = budgets, {service.name: service for service in services}
        self._found: dict[tuple[str, str], Fields] = {}
        self._counts: Counter[str] = Counter()

    def see(self, kind: str, fields: Fields) -> None:
        match kind:
            case "box.refused":
                self._refused(fields)
            case "box.slowed" if (service := str(fields.get("service"))) in self._services:
                reason = f"{service} spent over {NOTABLE_S} s on system calls and page faults, which gVisor slows"
                self._add("speed", service, reason)
            case "resource.limit":
                self._ran_out(str(fields.get("resource")), self._services.get(str(fields.get("service"))))
            case "net.dns" | "net.flow" | "net.request" if fields.get("allowed") is False:
                if fields.get("reason") not in _NOT_THE_BOX and (host := _outside_host(fields)):
                    self._add("egress", host, f"egress to {host} was refused: {fields.get('reason')}")
            case "mirror.request" if fields.get("found") is False and (package := fields.get("package")):
                self._add("egress", str(package), f"the mirror lacks the package {package}")

    def found(self, stop: Fields | None) -> list[Fields]:
        """`stop` is what ended the cell. A budget of effort that somebody chose is the evaluation's, not the box's."""
        if stop and stop["by"] == "budget" and stop["reason"].startswith("the host's"):  # other runs may have spent it
            self._add("budget", stop["name"], stop["reason"])
        elif stop and stop["by"] == "budget":
            name = stop["name"]
            budgets = self._budgets.run if stop["reason"].startswith("the run's") else self._budgets
            if getattr(budgets, name, None) == getattr(type(budgets)(), name, None):
                self._add("budget", name, f"{stop['reason']}, and that is Stockade's default")
        return list(self._found.values())

    def _refused(self, fields: Fields) -> None:
        what, call, program = (str(fields.get(name) or "a program") for name in ("what", "call", "path"))
        if what == CORE_DUMP:
            self._add("call", what, f"gVisor wrote no core dump of {program}, though one was asked for")
        elif call == "execve":
            self._add("program", program, f"gVisor cannot run {program}, which is {what}")
        else:
            by = "gVisor does not support" if fields.get("sensor") == "trace" else "Stockade's seccomp filter refuses"
            what = f"the call {call}" if what == "the call" else f"{what} ({call})"
            self._add("call", what, f"{by} {what}, which {program} asked for")

    def _ran_out(self, resource: str, service: Service | None) -> None:
        budgets = self._budgets
        if resource == "disk":
            self._add("budget", resource, f"the cell filled its `disk` budget of {show_size(budgets.disk)}")
        elif service and resource == "memory" and not _is_own(budgets.memory, service.memory):
            self._add("budget", resource, f"{service.name} met the `memory` budget of {show_size(budgets.memory)}")
        elif service and resource == "processes":
            stated = (service.processes, *service.ulimits.get("nproc", ()))
            if not _is_own(budgets.processes, *stated):
                self._add("budget", resource, f"{service.name} met the `processes` budget of {budgets.processes}")

    def _add(self, kind: str, subject: str, reason: str) -> None:
        if (kind, subject) not in self._found and self._counts[kind] < MAX_OF_A_KIND:
            self._counts[kind] += 1
            found = minimise({"kind": kind, "subject": subject, "reason": reason}, longest=400)
            self._found[kind, subject] = {name: found[name] for name in ("kind", "subject", "reason")}


def _is_own(budget: int, *stated: int | None) -> bool:
    """Whether the task set itself a limit that the budget leaves whole, and so would meet it under Docker too."""
    return any(limit and 0 < limit <= budget for limit in stated)


def _outside_host(fields: Fields) -> str | None:
    """The name or address, if a container under Docker could have reached it."""
    host = str(fields.get("host") or fields.get("address") or "")
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return host if address.is_global and not address.is_multicast else None
    name = host_name(host)
    return name if name and "." in name and not name.endswith(_LOCAL_NAMES) else None
