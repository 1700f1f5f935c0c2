"""The evidence of what a build tried to reach, and what that says about a failure or an incomplete image."""

import collections
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from stockade.engine.framing import Message
from stockade.errors import InputError
from stockade.evidence.minimise import minimise
from stockade.images.build import Step
from stockade.spec.names import NOT_LISTED, host_name
from stockade.spec.policy.egress import Egress
from stockade.warden.supervision.run_supervisor import RunSupervisor

MAX_EVENTS = 50_000
_MAX_NAMED = 8
_REPORTING_S = 0.5  # how long after a step's end the gateway may still be reporting it
_PRIVATE = re.compile(r"the name resolves to ([0-9a-f.:]+),")
_OWN_NAME = "buildkitsandbox"  # some resolvers ask for its IPv6 address, which /etc/hosts lacks under Docker too


class Refused(NamedTuple):
    host: str
    port: int | None
    reason: str


class Traffic:
    def __init__(self, run_supervisor: RunSupervisor, egress: Egress) -> None:
        self._run_supervisor, self._egress = run_supervisor, egress
        self._events = 0
        self._refused: dict[Refused, None] = {}
        self._missed: dict[str, None] = {}
        self._budget: str | None = None
        self._losses: list[tuple[float, str]] = []
        self.dropped: collections.Counter[str] = collections.Counter()

    def observe(self, kind: str, ring: str, fields: Message) -> None:
        fields = minimise(fields)
        self._events += 1
        if self._events > MAX_EVENTS and not (fields.get("outside") or kind.startswith("sensor.")):
            self.dropped[kind] += 1
        else:
            self._run_supervisor.record.add(None, kind, fields, ring=ring)
        if fields.get("allowed") is False:
            host = str(fields.get("host") or fields.get("address"))[:255]
            if host == _OWN_NAME or host.startswith("_"):  # apt asks for a service record before each name
                return
            if len(self._refused) < _MAX_NAMED:
                port = fields["port"] if isinstance(fields.get("port"), int) else None
                self._refused[Refused(host, port, str(fields.get("reason"))[:200])] = None
            self._lose(host)
        elif fields.get("found") is False:
            package = str(fields.get("package") or fields.get("path"))[:100]
            if len(self._missed) < _MAX_NAMED:
                self._missed[package] = None
            self._lose(package)
        elif kind == "net.budget":
            self._budget = str(fields.get("budget"))[:20]
            self._lose(f"what its {self._budget} budget cut off")
        elif kind.startswith("sensor."):  # a refusal may then have gone unheard
            self._lose("what its gateway failed to pass or to report")

    def _lose(self, what: str) -> None:
        if len(self._losses) < MAX_EVENTS:
            self._losses.append((time.time(), what))

    def lost(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(what for _, what in self._losses))[:_MAX_NAMED]

    def lost_by_step(self, steps: Sequence[Step]) -> dict[str, tuple[str, ...]]:
        """A loss is put down to the steps that were running. If none was, it is put down to all that ran."""
        ran = [step for step in steps if not step.cached]
        lost: dict[str, dict[str, None]] = {}
        for moment, what in dict.fromkeys((round(moment, 1), what) for moment, what in self._losses[:1000]):
            running = [
                step for step in ran[:1000] if step.started <= moment <= (step.completed or moment) + _REPORTING_S
            ]
            for step in running or ran[:1000]:
                lost.setdefault(step.name, {})[what] = None
        return {name: tuple(names)[:_MAX_NAMED] for name, names in lost.items()}

    def explain(self, error: InputError) -> InputError:
        if not (self._budget or self._missed or self._refused):
            return error
        if self._budget:
            cause = f"It spent its {self._budget} budget."
        elif self._missed:
            cause = f"The mirror does not hold {', '.join(self._missed)}."
        else:
            refusals = (f"{each.host} ({each.reason})" for each in self._refused)
            cause = "The gateway refused " + "; ".join(dict.fromkeys(refusals)) + "."
        return InputError(f"{error.message}\n{cause} Evidence: run {self._run_supervisor.run_id}.", self.cure())

    def cure(self) -> str:
        if self._budget:
            return f"Raise `build.budgets.{self._budget}` in the policy."
        if self._missed:
            return "Add them with `stockade mirror stock`."
        return cure(list(self._refused), self._egress) if self._refused else "Use `image build --no-cache`."


def cure(refused: Sequence[Refused], egress: Egress) -> str:
    fixes = []
    unlisted = [each for each in refused if each.reason == NOT_LISTED]
    private = {each.host: found[1] for each in refused if (found := _PRIVATE.match(each.reason))}
    if (unlisted or private) and not egress.package_sources:
        fixes.append("For the package sources that this host uses, write `build: {egress: {package_sources: true}}`.")
    if named := [each for each in unlisted if host_name(each.host)]:
        # A lookup does not tell the port.
        entries = [f"{each.host}:{port}" for each in named[:3] for port in ([each.port] if each.port else [80, 443])]
        listed = ", ".join(dict.fromkeys(entries))
        fixes.append(f"A build reaches only what its policy lists, as in `build: {{egress: {{allow: [{listed}]}}}}`.")
    if len(named) < len(unlisted):
        fixes.append("A build reaches no bare address: name it in `build.egress.hosts`, and allow that name.")
    if private:
        pins = ", ".join(f"{host}: '{address}'" for host, address in private.items())
        fixes.append(
            f"A name leads to a private address only if it is pinned, as in `build: {{egress: {{hosts: {{{pins}}}}}}}`."
        )
    return " ".join(fixes) or "Change that entry of `build.egress.allow`, or give the build a `build.mirror`."
