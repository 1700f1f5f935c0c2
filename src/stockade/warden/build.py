"""One build: its allocation, its gateway, and the evidence of what it tried to reach."""

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from stockade.cell.build_allocation import within_budgets
from stockade.cell.network.build import gateway_link
from stockade.engine.framing import Message
from stockade.errors import InputError
from stockade.evidence.minimise import minimise
from stockade.images.build import build_tree
from stockade.images.mirror import read_manifest
from stockade.images.store import Denied, Image, Record, Store
from stockade.spec.digests import digest_of
from stockade.spec.home import Home
from stockade.spec.policy.build import BuildPolicy
from stockade.spec.policy.policy import Policy
from stockade.warden.call import Call
from stockade.warden.run import new_run_id
from stockade.warden.supervision.run_supervisor import RunSupervisor

if TYPE_CHECKING:
    from stockade.warden.warden import Warden

MAX_EVENTS = 50_000
_MAX_NAMED = 8


class _Traffic:
    """Records what the gateway reports, and keeps enough of it to explain a failure."""

    def __init__(self, run_supervisor: RunSupervisor) -> None:
        self._run_supervisor = run_supervisor
        self._events = 0
        self.dropped: collections.Counter[str] = collections.Counter()
        self.refused: dict[str, str] = {}
        self.missed: dict[str, None] = {}
        self.budget: str | None = None

    def observe(self, kind: str, ring: str, fields: Message) -> None:
        fields = minimise(fields)
        self._events += 1
        if self._events > MAX_EVENTS and not (fields.get("outside") or kind.startswith("sensor.")):
            self.dropped[kind] += 1
        else:
            self._run_supervisor.record.add(None, kind, fields, ring=ring)
        if fields.get("allowed") is False and len(self.refused) < _MAX_NAMED:
            host = str(fields.get("host") or fields.get("address"))[:255]
            if not host.startswith("_"):  # apt asks for a service record before each name
                self.refused[host] = str(fields.get("reason"))[:200]
        elif fields.get("found") is False and len(self.missed) < _MAX_NAMED:
            self.missed[str(fields.get("package") or fields.get("path"))[:100]] = None
        elif kind == "net.budget":
            self.budget = str(fields.get("budget"))[:20]

    def lost(self) -> tuple[str, ...]:
        spent = [f"what its {self.budget} budget cut off"] if self.budget else []
        return (*self.refused, *self.missed, *spent)

    def explain(self, error: InputError, rules: BuildPolicy) -> InputError:
        if self.budget:
            cause, fix = f"It spent its {self.budget} budget.", f"Raise `build.budgets.{self.budget}` in the policy."
        elif self.missed and rules.mirror:
            cause = f"The mirror `{rules.mirror.name}` does not hold {', '.join(self.missed)}."
            fix = "Add them with `stockade mirror stock`."
        elif self.refused:
            cause = "The gateway refused " + "; ".join(f"{host} ({why})" for host, why in self.refused.items()) + "."
            host = next(iter(self.refused))
            fix = (
                "A build reaches only what its policy lists. Add each name that it needs, as in "
                f"`build: {{egress: {{allow: [{host}:80, {host}:443]}}}}`, or give it a mirror with `build.mirror`."
            )
        else:
            return error
        return InputError(f"{error.message}\n{cause} Evidence: run {self._run_supervisor.run_id}.", fix)


def could_do_better(denied: Denied, rules: BuildPolicy, home: Home) -> bool:
    """Rules that open no door cannot, so what was built with a network is still good for a run without one."""
    return bool(rules.egress.allow or rules.mirror) and _rules_digest(rules, home) != denied.rules_digest


def _rules_digest(rules: BuildPolicy, home: Home) -> str:
    """Of all that decides what a build can download. A mirror that is stocked again keeps its name."""
    stocked = rules.mirror and read_manifest(rules.mirror.folder(home).parent).model_dump(mode="json")
    return digest_of([rules.model_dump(mode="json", include={"egress", "mirror"}), rules.budgets.bytes_out, stocked])


async def run_build(
    warden: "Warden",
    call: Call,
    name: str,
    origin: str,
    dockerfile: str,
    args: Mapping[str, str],
    bases: Sequence[Image],
    rules: BuildPolicy,
) -> Image:
    policy = Policy(isolation=rules.isolation, budgets=rules.budgets, egress=rules.egress, mirror=rules.mirror)
    run_id, rules_digest = new_run_id(), _rules_digest(rules, warden.home)
    conditions = {"build": origin, "image": name, "bases": {base.reference: base.digest for base in bases}}
    async with (
        RunSupervisor(warden.home, run_id, policy, conditions, call.caller.uid) as run_supervisor,
        warden.ledger.allocation(f"the build of {origin}") as allocation,
        within_budgets(allocation, rules.budgets, f"The build of {origin}") as place,
    ):
        traffic = _Traffic(run_supervisor)
        try:
            async with gateway_link(allocation, policy, traffic.observe) as link:
                made = await build_tree(place, origin, dockerfile, args, bases, rules, call.body(), call.send, link)
        except InputError as error:
            raise traffic.explain(error, rules) from None
        finally:
            if traffic.dropped:
                reason = f"a build's record holds at most {MAX_EVENTS} events of its traffic"
                run_supervisor.record.add(None, "dropped", {"counts": dict(traffic.dropped), "reason": reason})
        lost = traffic.lost()  # a step may have shrugged it off
        record = Record(
            name=name,
            layers=made.layers,
            docker_config=made.docker_config,
            origin=f"{origin} (evidence {run_id})",
            substitutions={asked: used for base in bases for asked, used in base.substitutions.items()},
            denied=Denied(names=lost, evidence=run_id, rules_digest=rules_digest) if lost else None,
        )
        return Store(warden.home, call.caller.uid).add(record, made.disks)
