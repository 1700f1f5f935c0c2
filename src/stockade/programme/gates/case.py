"""One phase's view of the results: which of them speak for the plan, and which it has relied on."""

import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stockade.assure.result import HOST_IDENTITY, Advisory, Result
from stockade.measure.read.reading import Options
from stockade.programme.gates.records import Check, solution_policy_path
from stockade.programme.gates.results import Kind, Log, Results, Sealed
from stockade.spec.document import parse
from stockade.spec.host_note import named_identity, noted_image_node, read_note
from stockade.spec.hosts import kept_nodes, named_address, named_cluster
from stockade.spec.plan.plan import Plan
from stockade.spec.plan.rules import arms_of
from stockade.spec.plan.scope import BOUNDARY, EVERYTHING, Scope
from stockade.spec.policy.review import on_this_host


@dataclass
class Case:
    """What went wrong at a lower budget would go wrong at a higher one, so a failure counts from any `related` log.

    A pass needs a `covering` one.
    """

    plan_path: Path
    plan: Plan
    scope: Scope
    results: Results
    folder: Path  # where the commands that it suggests would put new results
    options: Options
    read: dict[Path, None] = field(default_factory=dict)
    doubts: dict[Path, str] = field(default_factory=dict)
    advisories: dict[Advisory, None] = field(default_factory=dict)
    assured_hosts: dict[str, None] = field(default_factory=dict)
    _passed_over: dict[Kind, str] = field(default_factory=dict)

    def related(self, kind: Kind, within: tuple[str, ...] = EVERYTHING, *, any_model: bool = False) -> list[Log]:
        """The logs of this configuration, whatever their budgets, and whether or not they can be believed."""
        found = []
        for log in (log for log in self.results.logs if log.kind == kind):
            if log.scope:
                apart = log.scope.changes(self.scope, within) + log.scope.other_model(self.scope) * (not any_model)
            else:  # all that is known of it is the policy in its evidence
                same = any(run.policy_digest == self.scope.policy_digest for run in log.verdict.evidence)
                same &= any_model or log.verdict.model == self.scope.model
                apart = [] if kind == "solution" or same else ["it was not given the plan"]
            if not self.passes_over(kind, log.path, apart):
                found.append(log)
                self.read[log.path] = None
                if log.doubt and not self._was_resumed(log):
                    self.doubts[log.path] = log.doubt
        self._note_unreadable(kind, None)
        return found

    def covering(self, kind: Kind, within: tuple[str, ...] = EVERYTHING, *, every_sample: bool = False) -> list[Log]:
        """The verified logs in which this model was given no less than the plan gives it."""
        found = []
        for log in self.related(kind, within):
            if not log.scope:
                self.passes_over(kind, log.path, ["it was not given the plan"])
            elif not log.doubt:
                short = log.scope.rises(self.scope) + log.scope.fewer_samples(self.scope) * every_sample + log.handicaps
                found += [] if self.passes_over(kind, log.path, short) else [log]
        return found

    def latest_runs(self, *, every_sample: bool) -> dict[str | None, Log | None]:
        """The last covering log of each arm. A plan that is not crossed has the one arm None."""
        last = {log.arm: log for log in self.covering("run", every_sample=every_sample)}
        return {arm.name: last.get(arm.name) for arm in arms_of(self.plan)} or {None: last.get(None)}

    def receipts(self, kind: Kind) -> Iterator[Sealed]:
        self._note_unreadable(kind)
        for each in (each for each in self.results.receipts if each.receipt.kind == kind):
            scope = each.receipt.scope
            if not self.passes_over(kind, each.path, scope.changes(self.scope, BOUNDARY) + scope.rises(self.scope)):
                self.read[each.path] = None
                yield each

    def isolations(self) -> list[str]:
        """Those that the policy names. What `auto` came to is learnt from the cells that ran under it."""
        policy, _ = on_this_host(self.plan.policy())
        ran = (log for log in self.results.logs if log.scope and not log.scope.changes(self.scope, BOUNDARY))
        seen = [sample.isolation for log in ran for sample in log.verdict.samples if sample.isolation]
        named = [policy.isolation, *policy.other_isolations()]
        return sorted({*named, *seen} - {"auto"}) or ["auto"]

    def hosts(self) -> dict[str | None, str]:
        """The one that is named now, and each that ran cells under this policy: a name by each identity."""
        address = named_address()
        ran = (log for log in self.results.logs if log.scope and not log.scope.changes(self.scope, BOUNDARY))
        seen = {identity: name for log in ran for identity, name in log.hosts.items()}
        if cluster := named_cluster():  # only a node that is listed here can come to get a cell
            tried = {
                parse(Result, each.receipt.result, each.path).conditions.get(HOST_IDENTITY)
                for each in self.receipts("assurance")
            }
            notes = {node.name: note for node in kept_nodes(cluster) if (note := read_note(node.name))}
            seen |= {note.identity: name for name, note in notes.items() if note.identity in tried}
            address = noted_image_node(cluster) or cluster
        return seen | {named_identity(): address.name if address else "this machine"}

    def passes_over(self, kind: Kind, path: Path, reasons: list[str]) -> bool:
        if reasons:
            self._passed_over[kind] = f" {path.name} does not count: {listed(reasons)}."
        return bool(reasons)

    def lacks(self, claim: str, kind: Kind, what: str, command: str | None) -> Check:
        return Check(claim=claim, outcome="gap", observed=what + self._passed_over.get(kind, ""), command=command)

    def command(self, template: str) -> str:
        paths = {"plan": self.plan_path, "folder": self.folder, "solution": solution_policy_path(self.plan_path)}
        return template.format(**{name: as_word(path) for name, path in paths.items()})

    def run_command(self) -> str:
        """A plan that requires a closed gate refuses the very run that would open it."""
        override = " --override 'To renew the gates'" * bool(self.plan.gates.require)
        return self.command("stockade run {plan} --log-dir {folder}") + override

    def _was_resumed(self, log: Log) -> bool:
        """The later log holds what was kept of it, and answers for that evidence."""
        finished = (each.lineage for each in self.results.logs if each.status == "success")
        return log.status != "success" and log.lineage in finished

    def _note_unreadable(self, *kinds: Kind | None) -> None:
        self.doubts |= {each.path: each.reason for each in self.results.unreadable if each.kind in kinds}


def as_word(path: Path) -> str:
    """For a shell, from the working directory."""
    relative = os.path.relpath(path)
    return shlex.quote("./" * relative.startswith("-") + relative)


def listed(items: Iterable[str], most: int = 5) -> str:
    distinct = list(dict.fromkeys(items))
    return "; ".join(distinct[:most]) + f"; and {len(distinct) - most} more" * (len(distinct) > most)
