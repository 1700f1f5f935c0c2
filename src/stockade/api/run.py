"""A run: one policy and one chain of evidence, under which cells are opened.

`Run` and `Cell` are public, so what only the rest of Stockade may use of them has a leading underscore.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio

from stockade.api.cell import Cell
from stockade.client.kept_evidence import KeptEvidence
from stockade.client.known_hosts import KnownHost, meet_for_work
from stockade.client.remote import Remote
from stockade.client.transport import WardenLocation, chosen_warden
from stockade.client.warden import Lease, take_lease
from stockade.engine.framing import Message
from stockade.errors import HostError, InputError
from stockade.inputs import compose
from stockade.inputs.bind_mounts import archive
from stockade.inputs.images.pull import ensure_image
from stockade.inputs.images.tools import read_file
from stockade.inputs.policy_files import gather
from stockade.spec.cell.cell import DEFAULT_IMAGE, Attachment, CellSpec, Labels, Network, Service
from stockade.spec.document import parse
from stockade.spec.host_note import HostCheck, identity_of
from stockade.spec.hosts import host_restored, kept_home, named_cluster
from stockade.spec.plan.loading import load_policy
from stockade.spec.policy.policy import Policy
from stockade.wire.cells import OpenCell
from stockade.wire.kept import OpenKept
from stockade.wire.message import Done
from stockade.wire.runs import OpenRun, RunOpened

PolicySource = Mapping[str, Any] | str | os.PathLike[str] | None
OnNotice = Callable[[dict[str, Any]], object]
_CLOSE_TIMEOUT_S = 300
_LAST_SEAL_S = 30
_UNCHECKED = {
    "assured": ("the boundary gate", "Run `stockade assure` on it, then `stockade gate`."),
    "drilled": ("a drill", "Run the plan again, which drills it."),
}


class UncheckedHostError(HostError):
    """It lacks a check that the plan requires."""


class Run:
    """`isolation` is what the policy came to on this host, and `notices` say what the host's ceiling took from it."""

    def __init__(self, lease: Lease[RunOpened, Done], home: WardenLocation, asked: Policy) -> None:
        self._lease, self._home = lease, home
        self.id: str = lease.ready.run
        self.isolation: str = lease.ready.isolation
        self.notices: list[str] = lease.ready.notices
        self._kept: KeptEvidence | None = None
        self._host: str | None = None  # as a gate knows it, if it is another machine
        self._checks: Sequence[HostCheck] = ()
        self._policy = parse(Policy, lease.ready.policy | {"isolation": self.isolation}, "the warden's answer")
        if isinstance(home, Remote):
            # These name the variables and files that this process reads and sends, so a host has no say in them.
            own = {"compose": asked.compose.within(self._policy.compose), "egress": asked.egress, "build": asked.build}
            self._policy = self._policy.model_copy(update=own)
            self._kept = KeptEvidence(home, self.id, lease.exchange.hang_up)
        self.evidence: Path = (kept_home(home.name) if isinstance(home, Remote) else home).evidence / self.id

    @property
    def _is_over(self) -> bool:
        """Before it is closed, this means that its warden has gone."""
        return self._lease.exchange.finished

    def _for_each_part(self, listener: Callable[["Run"], object]) -> None:
        """On a cluster, a run gains a part with evidence of its own on each node. Anywhere else it is its only one."""
        listener(self)

    def _part_of(self, cell: Cell) -> "Run":
        return self

    def _require_checked(self, host: WardenLocation, identity: str | None) -> None:
        """A host can change between the plan's start and a run that follows a lost link, and a node can join."""
        for check in self._checks:
            if identity and identity not in check.passed:
                required, fix = _UNCHECKED[check.what]
                raise UncheckedHostError(
                    f"The plan requires {required}, and {host}, as it is now, was not {check.what}.", fix
                )

    @classmethod
    async def _open(
        cls, policy: Policy | PolicySource = None, conditions: Message | None = None, home: WardenLocation | None = None
    ) -> "Run":
        if isinstance(policy, Mapping):
            policy = parse(Policy, policy, "the policy")
        elif not isinstance(policy, Policy):
            policy = load_policy(Path(policy) if policy else None)
        if not home and (cluster := named_cluster()):
            from stockade.api.spread_run import SpreadRun  # which is made of these

            return await SpreadRun._spread(cluster, policy, conditions or {})
        home, conditions, files = home or chosen_warden(), conditions or {}, gather(policy.egress)
        if isinstance(home, Remote):
            facts = await meet_for_work(home)
            conditions = conditions | {"host": {"name": home.name, "configuration": facts.configuration()}}
        lease = await take_lease(asked := OpenRun(policy=policy, conditions=conditions), home, [files])
        try:
            run = cls(lease, home, policy)
            if run._kept:
                run._host = identity_of(facts.key, facts.configuration())
                await run._kept.begin(asked.as_json()["conditions"])
        except BaseException:
            lease.exchange.close()
            raise
        return run

    async def _close(self) -> None:
        """Destroy the cells that are left, and seal the evidence."""
        try:
            with anyio.fail_after(_CLOSE_TIMEOUT_S, shield=True):
                self._lease.exchange.end()
                await self._lease.exchange.reply()
            if self._kept:
                with anyio.move_on_after(_LAST_SEAL_S, shield=True):
                    await self._kept.finish()
                await self._kept.finish()  # captures can be large, so the wait for them may be interrupted
                await self._kept.complete_earlier()
        finally:
            self._lease.exchange.close()

    async def _start(
        self,
        spec: CellSpec,
        copies: Mapping[str, Path] | Path | None = None,
        labels: Labels | None = None,
        on_notice: OnNotice | None = None,
        keep: bool = False,
    ) -> Cell:
        """Open a cell whose images are in the store. The caller closes it. `copies` may be a tar that is ready."""
        if isinstance(self._home, Remote):
            KnownHost(self._home.name).require_in_use()
        asked = OpenCell(run=self.id, spec=spec, labels=labels or Labels())
        asked = asked.model_copy(update={"keep": True}) if keep else asked  # an older warden would refuse the key
        disk = self._policy.budgets.disk
        body = read_file(copies) if isinstance(copies, Path) else archive(copies, disk) if copies else None
        lease = await take_lease(asked, self._home, body, on_notice and (lambda notice: on_notice(notice.as_json())))
        return Cell(lease, self._home, [service.name for service in spec.services], self._kept)

    async def _reopen(self, ended: str, services: Sequence[str]) -> Cell:
        """Open a cell on the disk that was kept of that one. The caller closes it."""
        return Cell(await take_lease(OpenKept(run=self.id, cell=ended), self._home), self._home, services, self._kept)

    @contextlib.asynccontextmanager
    async def _cell(
        self,
        spec: CellSpec,
        copies: Mapping[str, Path] | None = None,
        labels: Labels | None = None,
        on_notice: OnNotice | None = None,
    ) -> AsyncIterator[Cell]:
        cell = await self._start(spec, copies, labels, on_notice)
        try:
            yield cell
        finally:
            await cell._close()

    @contextlib.asynccontextmanager
    async def cell(
        self,
        image: str | None = None,
        *,
        compose_file: str | os.PathLike[str] | None = None,
        task: str = "exec",
        sample: str | None = None,
        on_notice: OnNotice | None = None,
    ) -> AsyncIterator[Cell]:
        """A fresh cell from an image, a compose file or a Dockerfile; with none, from the default image."""
        labels = parse(Labels, {"task": task, "sample": sample}, "the cell")
        copies = None
        if compose_file is not None:
            if image is not None:
                raise InputError("Both an image and a compose file were given.", "Give one of them.")
            project = compose.load(Path(compose_file), metadata={}, policy=self._policy, labels=labels)
            if on_notice:
                for notice in project.notices:
                    on_notice({"notice": "policy", "reason": notice})
            spec, copies = await compose.stock(project, self._policy), project.copies
        else:
            if named_cluster() or self._home == chosen_warden():
                await ensure_image(image or DEFAULT_IMAGE, policy=self._policy)
            spec = lone_service(image or DEFAULT_IMAGE)
        async with self._cell(spec, copies, labels, on_notice) as cell:
            yield cell


def lone_service(image: str = DEFAULT_IMAGE, **fields: Any) -> CellSpec:
    """One idle service, on a network so that the gateway sees what it tries."""
    fields = {"name": "default", "image": image, "idle": True, "networks": (Attachment(network="default"),)} | fields
    return CellSpec(services=(Service.model_validate(fields),), networks={"default": Network()})


@contextlib.asynccontextmanager
async def run_under(
    policy: Policy | PolicySource, *, conditions: Message | None = None, home: WardenLocation | None = None
) -> AsyncIterator[Run]:
    """`open_run` for Stockade's own use. `conditions` go into the first event of the evidence."""
    with host_restored():
        run = await Run._open(policy, conditions, home)
        try:
            yield run
        finally:
            await run._close()


def open_run(policy: PolicySource = None) -> contextlib.AbstractAsyncContextManager[Run]:
    """`policy` is a path or a mapping. Without one, STOCKADE_POLICY names it, or the defaults hold."""
    return run_under(policy)
