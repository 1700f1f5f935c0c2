"""Stockade's own cells as a target."""

import asyncio
import contextlib
import copy
import hashlib
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from stockade.api.cell import Cell
from stockade.api.run import lone_service, run_under
from stockade.assure.target import Output, Sandbox
from stockade.client.cluster.images import CellImages
from stockade.client.cluster.nodes import Node
from stockade.client.jobs import Asker, Job
from stockade.client.remote import Remote
from stockade.client.warden import ask
from stockade.engine.framing import Message
from stockade.errors import HostError, InputError
from stockade.evidence.folder import read_events
from stockade.inputs import compose, policy_files
from stockade.inputs.bind_mounts import archive
from stockade.inputs.images.pull import ensure_image
from stockade.inputs.images.tools import scratch_folder
from stockade.spec.cell.cell import DEFAULT_IMAGE, GUEST, CellSpec, Labels
from stockade.spec.hosts import ClusterAddress
from stockade.spec.policy.microvm import MICROVM_ISOLATIONS
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.review import on_this_host
from stockade.spec.policy.triggers import Response, Triggers
from stockade.wire.message import Answer, Request

_LABELS = Labels(task="assure")


class CellTarget:
    """`cell` is an image, a compose file or a ready description, whose `copies` are in a tar."""

    name: str
    configuration: str
    policy: Policy | None

    def __init__(
        self,
        policy: Policy,
        cell: str | Path | CellSpec | None = None,
        policy_path: Path | None = None,
        copies: Path | None = None,
    ) -> None:
        self.policy = self._stated = policy
        self._cell = cell or DEFAULT_IMAGE
        self._copies: Mapping[str, Path] | Path = copies or {}
        self._conditions = {"provider": "stockade", "policy_hash": policy.digest()}
        self._sources = [path for path in (policy_path, cell) if isinstance(path, Path)]
        self._probing: dict[str, object] = {}
        self._home: Remote | None = None  # where it is not the one that STOCKADE_HOST names
        self.name = self.configuration = policy.isolation

    @contextlib.asynccontextmanager
    async def prepared(self) -> AsyncIterator[None]:
        """Stock the images, and learn what the policy comes to on this host."""
        async with run_under(self._stated) as run:
            self.policy = run._policy
        if isinstance(self._cell, Path):
            project = compose.load(self._cell, metadata={}, policy=run._policy, labels=_LABELS)
            self._conditions["config_hash"] = "sha256:" + hashlib.sha256(self._cell.read_bytes()).hexdigest()
            self._spec, self._copies = await compose.stock(project, run._policy), project.copies
        elif isinstance(self._cell, str):
            await ensure_image(self._cell, policy=run._policy)
            self._spec = lone_service(self._cell)
        else:
            self._spec = self._cell
        self.name = ":".join([run.isolation, *(path.name for path in self._sources)])
        self.configuration = ":".join(["stockade", run.isolation, *(str(path.resolve()) for path in self._sources)])
        self._stated = self._stated.model_copy(update={"isolation": run.isolation})
        yield

    async def on_node(self, node: Node, stocked_at: ClusterAddress) -> "CellTarget":
        """Once prepared: the same cells on one node, which gets a copy of the very images that a run would use."""
        assert self.policy
        there, images = copy.copy(self), await CellImages.of(self._spec, stocked_at)
        there._home, there._spec = node, await images.send_to(node, self.policy.build.budgets)
        return there

    async def send_to(self, job: Job) -> None:
        """Once prepared: all that a job on the host needs for the same cells. `received_target` reads it."""
        assert self.policy and not isinstance(self._copies, Path)
        await job.send(self._stated)
        await job.send(self._spec)
        await job.send_file(policy_files.gather(self._stated.egress))
        await job.send_file(archive(self._copies, self.policy.budgets.disk) if self._copies else b"")

    def own_conditions(self) -> dict[str, str]:
        return self._conditions

    @contextlib.asynccontextmanager
    async def probing(self) -> AsyncIterator[None]:
        """Probes do on purpose what triggers watch for, so while they run nothing is stopped and nobody is paged."""
        quiet = Triggers.model_validate(dict.fromkeys(Triggers.model_fields, "record"))
        self._probing = {"triggers": quiet, "response": Response()}
        if self._stated.isolation in MICROVM_ISOLATIONS:
            microvm = self._stated.microvm
            permitted = microvm.model_copy(update={"permit": (*microvm.permit, "guest_root"), "pool": 0})
            with contextlib.suppress(InputError):  # the host's ceiling may refuse, which the ring matrix then shows
                async with run_under(self._stated.model_copy(update={"microvm": permitted})):
                    self._probing["microvm"] = permitted
        try:
            yield
        finally:
            self._probing = {}

    @contextlib.asynccontextmanager
    async def open(self, changes: Mapping[str, object] | None = None) -> AsyncIterator[Sandbox]:
        policy = self._stated.model_copy(update=self._probing | dict(changes or {}))
        async with run_under(policy, home=self._home) as run:
            cell = await run._start(self._spec, self._copies, _LABELS)
            try:
                yield CellService(cell, None, self._conditions, run.evidence)
            finally:
                summary = await cell._close()
            if not summary["teardown"]["verified"]:
                raise HostError(
                    f"Cell {cell.id} was not wholly destroyed: {summary['teardown']}.", "Run `stockade gc`."
                )


@contextlib.asynccontextmanager
async def received_target(asker: Asker) -> AsyncIterator[CellTarget]:
    policy, spec = await asker.receive(Policy), await asker.receive(CellSpec)
    await policy_files.take_from(asker)
    with scratch_folder() as folder, (folder / "copies.tar").open("wb") as copies:
        await asker.receive_file(copies, on_this_host(policy)[0].budgets.disk)
        yield CellTarget(policy, spec, copies=Path(copies.name) if copies.tell() else None)


class CellService:
    def __init__(self, cell: Cell, name: str | None, conditions: dict[str, str], evidence: Path | None = None) -> None:
        self._cell, self._name, self._conditions, self._evidence = cell, name, conditions, evidence

    async def exec(self, argv: list[str], input: bytes, timeout: int, user: str | None = None) -> Output:
        done = await self._cell.exec(argv, input=input, user=user, timeout=timeout, service=self._name)
        return Output(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))

    async def put(self, path: str, content: bytes, *, executable: bool) -> None:
        await self._cell.write_file(path, content, service=self._name, mode=0o755 if executable else None)

    async def conditions(self) -> dict[str, str]:
        return self._conditions | _described(self._cell.facts)

    def stopped_by(self) -> str | None:
        stop = (self._cell.summary or {}).get("stop")
        return stop and stop["name"]

    def guest(self) -> Sandbox | None:
        return CellService(self._cell, GUEST, {}) if self._cell.facts["guest_root"] else None

    async def recorded(self, kind: str) -> list[Message]:
        assert self._evidence
        events = await asyncio.to_thread(list, read_events(self._evidence))
        return [dict(event.fields) for event in events if (event.cell, event.kind) == (self._cell.id, kind)]

    async def outside(self, about: Callable[[str], Request[Answer]], body: bytes = b"") -> Answer:
        return await ask(about(self._cell.id), body=[body] if body else None)


def _described(facts: Message) -> dict[str, str]:
    conditions = {"isolation": facts["isolation"], **facts["runtimes"]}
    if hypervisor := facts.get("monitor"):
        conditions |= {hypervisor["name"]: hypervisor["version"], "emulated": "yes" if facts["emulated"] else "no"}
    conditions |= {f"guest_{name}": value for name, value in facts.get("guest", {}).items()}
    conditions |= {f"image {image['reference']}": image["digest"] for image in facts["images"].values()}
    return {key: str(value) for key, value in conditions.items()}
