"""One build: its cache, its engine and gateway, and the image that comes of it."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from stockade.cell import builder
from stockade.cell.allocation import Allocation
from stockade.cell.build_allocation import within_budgets
from stockade.cell.microvm.choice import choose_hypervisor
from stockade.cell.microvm.hypervisor import Hypervisor
from stockade.cell.microvm.store import GuestStore
from stockade.cell.network import gateway
from stockade.cell.started_engine import start_engine
from stockade.cell.storage.scratch import make_file_system
from stockade.cell.waiting import in_thread
from stockade.engine.framing import CHUNK_BYTES, Message
from stockade.errors import HostError, InputError
from stockade.images.build import Report, job_line, read_report, too_many_layers, unpack_layers
from stockade.images.build_cache import KEPT_S, BuildCache, CacheNotes, prune_caches
from stockade.images.mirror import read_manifest
from stockade.images.reader_jail import JailResources
from stockade.images.store import Denied, Image, Record, Store
from stockade.images.unpack import WaitingJail
from stockade.spec.cell.manifests import MAX_LAYERS
from stockade.spec.digests import digest_of
from stockade.spec.home import Home
from stockade.spec.policy.build import BuildPolicy
from stockade.spec.policy.microvm import MICROVM_ISOLATIONS, Isolation
from stockade.spec.policy.policy import Policy
from stockade.tools.installed import installed_tools
from stockade.warden.build_traffic import MAX_EVENTS, Traffic
from stockade.warden.call import Call
from stockade.warden.run import new_run_id
from stockade.warden.supervision.run_supervisor import RunSupervisor
from stockade.warden.warden import Warden
from stockade.wire.builds import BuildImage

_REMEMBERED_LAYERS = 512


class MissingBasesError(Exception):
    """The Dockerfile asked for images that the request did not give. The arguments are their names."""


def could_do_better(rules_digest: str, rules: BuildPolicy, home: Home) -> bool:
    """Rules that open no door cannot, so what was built with a network is still good for a run without one."""
    return _opens_door(rules) and _rules_digest(rules, home) != rules_digest


def _opens_door(rules: BuildPolicy) -> bool:
    return bool(rules.egress.allow or rules.egress.package_sources or rules.mirror)


def _rules_digest(rules: BuildPolicy, home: Home) -> str:
    """Of all that decides what a build can download. A mirror that is stocked again keeps its name."""
    stocked = rules.mirror and read_manifest(rules.mirror.folder(home).parent).model_dump(mode="json")
    doors = rules.model_dump(mode="json", include={"egress", "mirror"}, exclude_defaults=True)
    return digest_of([doors, rules.budgets.bytes_out, rules.budgets.requests, stocked])


@dataclass
class Build:
    warden: Warden
    call: Call
    asked: BuildImage
    name: str
    bases: Mapping[str, Image]  # by the Dockerfile's names
    policy: Policy  # the user's, under the host's ceiling
    isolation: Isolation  # of the steps
    gateways: gateway.RunState

    def __post_init__(self) -> None:
        self._home, self._rules, self._origin = self.warden.home, self.policy.build, self.asked.origin
        self._store, self._run_id = Store(self._home, self.call.caller.uid), new_run_id()
        self._rules_digest = _rules_digest(self._rules, self._home)
        # The same line of policy opens more once the host has been given another source.
        sources = self.asked.package_sources
        self._doors_digest = digest_of([self._rules_digest, sorted(sources.allow) if sources else None])
        # The isolation is part of it, so the host's kernel never mounts a disk that a guest has had.
        scope = [self.asked.cache_scope, self.isolation, self._rules.budgets.disk]
        self._cache = BuildCache(
            self._home, self.call.caller.uid, [*scope, installed_tools(self._home).builder_disk.name]
        )
        self._notes = CacheNotes()

    async def run(self) -> Image:
        await in_thread(lambda: prune_caches(self._home, None, KEPT_S))
        hypervisor = await self._hypervisor()
        bases = {base.reference: base.digest for base in self.bases.values()}
        conditions: Message = {"build": self._origin, "image": self.name, "bases": bases}
        conditions |= {"package_sources": self.gateways.package_sources()} if self._rules.egress.package_sources else {}
        conditions |= {"emulated": not hypervisor.kvm} if hypervisor else {}
        async with (
            self._cache.turn(),
            RunSupervisor(self._home, self._run_id, self.gateways.policy, conditions, self._store.owner) as supervisor,
            self.warden.ledger.allocation(f"the build of {self._origin}", supervisor.check_teardown) as allocation,
            within_budgets(allocation, self._rules.budgets, f"The build of {self._origin}") as resources,
        ):
            self.call.opened_run(self._run_id)
            traffic = Traffic(supervisor, self._rules.egress)
            try:
                return await self._build(allocation, resources, hypervisor, traffic)
            finally:
                if traffic.dropped:
                    reason = f"a build's record holds at most {MAX_EVENTS} events of its traffic"
                    supervisor.record.add(None, "dropped", {"counts": dict(traffic.dropped), "reason": reason})

    async def _hypervisor(self) -> Hypervisor | None:
        if self.isolation not in MICROVM_ISOLATIONS:
            return None
        return await choose_hypervisor(
            GuestStore(self._home),
            lambda: self.warden.ledger.allocation("KVM probe"),
            self.policy.microvm,
            allow_emulation=self.policy.allow_emulation,
        )

    async def _take_cache(self, allocation: Allocation) -> Path:
        notes = self._cache.notes() if self.asked.cache else None
        if notes and _opens_door(self._rules) and notes.lossy_rules - {self._doors_digest}:
            notes = None
        disk = self._cache.take(allocation.directory, reuse=notes is not None)
        if notes and disk.exists():
            stored = {name: layer for name, layer in notes.layers.items() if self._store.disk(layer).exists()}
            self._notes = notes.model_copy(update={"layers": stored})
        else:
            await make_file_system(allocation, disk, self._rules.budgets.disk)
        return disk

    async def _build(
        self, allocation: Allocation, resources: JailResources, hypervisor: Hypervisor | None, traffic: Traffic
    ) -> Image:
        disk, run, report, jail = await self._take_cache(allocation), None, None, None
        spec = builder.engine_spec(self.policy, self.isolation, allocation.tools, self.bases.values(), disk)
        try:
            with self._store.holding(layers=self._notes.layers.values()):
                async with (
                    start_engine(allocation, spec, hypervisor) as engine,
                    gateway.attach(allocation, engine.outer_network, self.gateways, observe=traffic.observe) as door,
                ):
                    run = builder.BuilderRun(engine, spec, self.policy, self._origin)
                    jail = await WaitingJail.start(resources, self._rules.budgets.disk)
                    await run.run(self.bases.values(), self._input(door), self.call.send)
                report = await asyncio.to_thread(read_report, run.output)
                if report and report.missing:
                    raise MissingBasesError(*report.missing)
                if not report or report.error:
                    raise self._failure(run, report, traffic)
                return await self._add(resources, jail, run.output, report, traffic)
        finally:
            if jail:
                jail.dismiss()
            # With no report, nothing tells which steps went without what.
            if run and run.left_cache_whole and (report or not traffic.lost()):
                notes = self._notes_after(report or Report(), traffic)
                with contextlib.suppress(OSError):  # the cache only saves time
                    await in_thread(lambda: self._cache.put_back(disk, notes))

    async def _input(self, door: gateway.Gateway) -> AsyncIterator[bytes]:
        recipe = self.asked.recipe
        options = {f"build-arg:{name}": value for name, value in recipe.args.items()}
        options |= {f"context:{name}": f"local:named-{number}" for number, name in enumerate(recipe.folders)}
        options |= {f"context:{name}": f"docker-image://{image}" for name, image in recipe.images.items()}
        options |= {"target": recipe.target} if recipe.target else {}
        stored, processors = self._notes.layers, self._rules.budgets.cpus
        line = job_line(recipe.dockerfile, options, self.bases, stored, door.environment, door.files, processors)
        for start in range(0, len(line), CHUNK_BYTES):
            yield line[start : start + CHUNK_BYTES]
        async for chunk in self.call.body():
            yield chunk

    def _failure(self, run: builder.BuilderRun, report: Report | None, traffic: Traffic) -> Exception:
        if spent := run.spent_budget():
            return spent
        if not report:
            said = run.last_words.decode(errors="replace").strip()
            return HostError(f"The builder failed on {self._origin}:\n{said}", "Run `stockade doctor`.")
        if "no space left" in f"{report.output} {report.error}".lower():
            return run.out_of_room()
        lines = [line.rstrip().rpartition("\r")[2][:400] for line in report.output.rstrip().split("\n")[-12:] if line]
        # A step's command can be pages long, and its status comes last.
        cause = report.error.removeprefix("failed to solve: ")
        lines.append(cause if len(cause) < 600 else f"{cause[:300]} ... {cause[-300:]}")
        fix = "`stockade image build` shows all of its output."
        if self._rules.isolation == "gvisor" and re.search("not (supported|implemented)", report.output):
            fix = "gVisor lacks some calls. `build: {isolation: container}` has a weaker boundary."
        if re.search("(mknod: |cannot create special file ).*not permitted", report.output):
            fix = "Only gVisor lets a step make devices, and no image keeps any. Remove those commands."
        where = f" at line {report.line}" if report.line else ""
        error = InputError("\n".join([f"The build of {self._origin} failed{where}:", *lines]), fix)
        return traffic.explain(error)

    async def _add(
        self, resources: JailResources, jail: WaitingJail, output: Path, report: Report, traffic: Traffic
    ) -> Image:
        made = await unpack_layers(resources, jail, output, report.layers, self._origin)
        known = self._notes.layers | {name: layer for name, (layer, _) in made.items()}
        under = {base.digest: base.record.layers for base in self.bases.values()}
        try:
            layers = (*(under[report.base] if report.base else ()), *(known[layer.id] for layer in report.layers))
        except KeyError:
            raise HostError(f"The builder named a layer of {self._origin} that it never sent.") from None
        if len(layers) > MAX_LAYERS:
            raise too_many_layers(self._origin)
        # A step may have shrugged a refusal off, in this build or in the one that cached it.
        losses = [self._denied(traffic.lost(), traffic)] if traffic.lost() else []
        losses += [lost for step in report.steps if step.cached and (lost := self._notes.losses.get(step.name))]
        names = tuple(dict.fromkeys(name for lost in losses for name in lost.names))
        record = Record(
            name=self.name,
            layers=layers,
            docker_config=(report.image and report.image.config) or {},
            origin=f"{self._origin} (evidence {self._run_id})",
            substitutions={asked: used for base in self.bases.values() for asked, used in base.substitutions.items()},
            denied=losses[0].model_copy(update={"names": names}) if losses else None,
        )
        image = self._store.add(record, [disk for _, disk in made.values()])
        self._notes = self._notes.model_copy(update={"layers": dict(list(known.items())[-_REMEMBERED_LAYERS:])})
        return image

    def _notes_after(self, report: Report, traffic: Traffic) -> CacheNotes:
        losses = {name: self._denied(names, traffic) for name, names in traffic.lost_by_step(report.steps).items()}
        lossy_rules = self._notes.lossy_rules | ({self._doors_digest} if traffic.lost() else set())
        return self._notes.model_copy(update={"losses": self._notes.losses | losses, "lossy_rules": lossy_rules})

    def _denied(self, names: tuple[str, ...], traffic: Traffic) -> Denied:
        return Denied(names=names, evidence=self._run_id, rules_digest=self._rules_digest, cure=traffic.cure())
