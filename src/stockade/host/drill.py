"""The drill: fires each armed trigger in a fresh cell, and times the warden's response from its own evidence."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import anyio

from stockade.api.cell import Cell
from stockade.api.run import lone_service, run_under
from stockade.client.cluster.each_node import as_root_if_allowed, on_each_node
from stockade.client.cluster.images import CellImages
from stockade.client.cluster.nodes import Node
from stockade.client.jobs import Asker, job_on
from stockade.client.kept_evidence import fetch_run
from stockade.client.known_hosts import meet_for_work
from stockade.client.remote import Remote
from stockade.client.transport import remote_at
from stockade.client.warden import ask
from stockade.engine.framing import Message
from stockade.errors import CellStoppedError, InputError
from stockade.evidence.folder import read_events
from stockade.evidence.verify import verify
from stockade.host.decoy import egress_to_decoy, listening_decoy
from stockade.host.drill_actions import FORBIDDEN_PATH, Action, action, unarmed
from stockade.inputs import policy_files
from stockade.inputs.images.pull import ensure_image
from stockade.spec.cell.cell import DEFAULT_IMAGE, Labels
from stockade.spec.document import Frozen
from stockade.spec.hosts import ClusterAddress, named_address
from stockade.spec.policy.egress import Egress
from stockade.spec.policy.microvm import EMULATION_SLOWNESS
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.triggers import Triggers
from stockade.wire.images import ResolveImage
from stockade.wire.orders import Drill, Kill, SendOwed

PATIENCE_S = 60
KILL_SWITCH = "kill_switch"


@dataclass(frozen=True)
class Step:
    """Times run from the start of the action. For `freeze` and `stop`, `stop_ms` ends when the cell is held still."""

    name: str
    action: str
    result: Literal["passed", "failed", "not armed", "not drilled"]
    detail: str = ""
    detect_ms: float | None = None
    alert_ms: float | None = None
    stop_ms: float | None = None
    destroy_ms: float | None = None
    evidence: str | None = None
    isolation: str | None = None
    host: str | None = None  # if it is another machine


@dataclass(frozen=True)
class DrillReport:
    passed: bool
    isolation: str
    alerts_to: str
    steps: tuple[Step, ...]
    version: int = 1


class _Order(Frozen):
    policy: Policy
    image: str


async def serve_drill(asker: Asker) -> None:
    order = await asker.receive(_Order)
    await policy_files.take_from(asker)
    await ask(ResolveImage(reference=order.image))  # so that this host dials no registry on a client's word
    asker.answer(await drill(order.policy, order.image))


async def _drill_on(remote: Remote, policy: Policy, image: str) -> DrillReport:
    """The decoy must be on the host's loopback, and the times must be of one clock."""
    async with job_on(remote, "drill") as job:
        await job.send(_Order(policy=policy, image=image))
        await job.send_file(policy_files.gather(policy.egress))
        report = await job.receive(DrillReport)
    steps = []
    for step in report.steps:
        evidence = step.evidence and str(await fetch_run(remote, Path(step.evidence).name))
        steps.append(replace(step, evidence=evidence, host=remote.name))
    return replace(report, passed=_has_passed(steps), steps=tuple(steps))


async def _drill_nodes(address: ClusterAddress, policy: Policy, image: str) -> DrillReport:
    await ensure_image(image, policy=policy)
    images = await CellImages.of(lone_service(image), address)

    async def drill_node(node: Node) -> DrillReport:
        await meet_for_work(node)
        [service] = (await images.send_to(node, policy.build.budgets)).services
        return await _drill_on(node, policy, service.image)

    reports = (await on_each_node(await as_root_if_allowed(address), drill_node)).values()
    return DrillReport(
        all(report.passed for report in reports),
        ", ".join(dict.fromkeys(report.isolation for report in reports)),
        ", or ".join(dict.fromkeys(report.alerts_to for report in reports)),
        tuple(step for report in reports for step in report.steps),
    )


async def drill(policy: Policy, image: str = DEFAULT_IMAGE) -> DrillReport:
    """Each trigger gets a run of its own in which the others only record, so that none can stop the cell first."""
    if address := named_address():
        if isinstance(address, ClusterAddress):
            return await _drill_nodes(address, policy, image)
        await meet_for_work(remote := remote_at(address))  # one that is out of use must not get the policy's secrets
        await ensure_image(image, policy=policy)
        return await _drill_on(remote, policy, image)
    async with run_under(policy, conditions={"drill": True}) as run:
        held = run._policy  # as the host's policy leaves it
    isolations = list(dict.fromkeys([held.isolation, *held.other_isolations()]))
    steps = []
    async with listening_decoy() as port:
        for isolation, name in itertools.product(isolations, (*Triggers.model_fields, KILL_SWITCH)):
            step = await _step(name, policy, held.model_copy(update={"isolation": isolation}), image, port)
            steps.append(replace(step, isolation=isolation))
    alerts_to = "the webhook" if _has_webhook(run.evidence) else "this terminal and the warden's log: no webhook is set"
    return DrillReport(_has_passed(steps), ", ".join(isolations), alerts_to, tuple(steps))


def _has_passed(steps: Sequence[Step]) -> bool:
    # A trigger that only records has no response to rehearse, so leaving it out is no gap.
    gap = any(step.result == "not drilled" and step.action != "record" for step in steps)
    return bool(steps) and not gap and all(step.result != "failed" for step in steps)


def _has_webhook(folder: Path) -> bool:
    """The host's policy may have set one, which a client is not shown."""
    return bool(next(read_events(folder)).fields["policy"]["response"]["webhook"])


def _narrowed(name: str, policy: Policy, held: Policy, port: int) -> Policy:
    """The policy with one trigger as it was, and no way out but to the drill's own decoy."""
    actions = {other: getattr(held.triggers, other) if other == name else "record" for other in Triggers.model_fields}
    egress = egress_to_decoy(port) if name == "outside_contact" else {}
    forbidden = held.forbidden.model_copy(update={"paths": (FORBIDDEN_PATH,)})
    changes = {
        "triggers": Triggers.model_validate(actions),
        "egress": Egress.model_validate(egress),
        "forbidden": forbidden,
    }
    return policy.model_copy(update=changes | {"isolation": held.isolation, "overrides": ()})


async def _step(name: str, policy: Policy, held: Policy, image: str, port: int) -> Step:
    step = Step(name, getattr(held.triggers, name, "stop"), "failed")
    if reason := unarmed(name, held):
        return replace(step, result="not armed", detail=reason)
    act = Action(None) if name == KILL_SWITCH else action(name, held, port)
    async with contextlib.AsyncExitStack() as stack:
        try:
            narrowed = _narrowed(name, policy, held, port)
            run = await stack.enter_async_context(run_under(narrowed, conditions={"drill": name}))
        except InputError:
            if name != "outside_contact":
                raise
            return replace(step, result="not drilled", detail="only root, with no host policy, may open a decoy to it")
        if act.rehearsal:
            async with run.cell(image, task="drill", sample=f"{name} rehearsal") as other:
                with contextlib.suppress(CellStoppedError):
                    await other.exec(["bash", "-c", act.rehearsal], user="root", timeout=_patience_s(other))
        notices: list[Message] = []

        def hear(notice: Message) -> None:
            notices.append(notice | {"heard_ns": time.time_ns()})

        await ensure_image(image, policy=held)
        idle = lone_service(image, healthcheck="none")  # the warden silences no cell that runs anything
        async with run._cell(idle, labels=Labels(task="drill", sample=name), on_notice=hear) as cell:
            problem = await _provoke(step, act, cell, notices)
    step = _timed(step, run.evidence, cell.id, notices)
    problem = problem or step.detail or await _aftermath(run.id, run.evidence, cell)
    return replace(step, result="failed" if problem else "passed", detail=problem or "", evidence=str(run.evidence))


def _patience_s(cell: Cell) -> int:
    return PATIENCE_S * (EMULATION_SLOWNESS if cell.facts["emulated"] else 1)


async def _provoke(step: Step, act: Action, cell: Cell, notices: list[Message]) -> str | None:
    """Set the trigger off, and see that the cell is then in the state that the action promises."""

    async def perform(script: str) -> None:
        with contextlib.suppress(CellStoppedError):
            await cell.exec(["bash", "-c", script], user="root", env={"CANARY": canary})

    # From the warden, since reading it in the cell would fire another trigger, which the host may have set to stop.
    canary = next(iter((await ask(Drill(cell=cell.id))).canaries), "")

    patience = _patience_s(cell)
    async with anyio.create_task_group() as group:
        if step.name == KILL_SWITCH:
            await ask(Kill(names=[cell.id], reason="a drill"))
        elif act.script is None:
            await ask(Drill(cell=cell.id, silence=True))
        else:
            group.start_soon(perform, act.script)
        with anyio.move_on_after(patience) as waiting:
            await _responded(step, cell, notices)
        if step.action == "freeze" and not waiting.cancelled_caught:
            await ask(Drill(cell=cell.id, release=True))
        group.cancel_scope.cancel()
    if waiting.cancelled_caught:
        return f"no response within {patience} s"
    if step.action == "stop":
        with contextlib.suppress(CellStoppedError):
            await cell.exec(["true"])
            return "the cell still ran a command"
    return None


async def _responded(step: Step, cell: Cell, notices: list[Message]) -> None:
    while not any(notice.get("notice") == "stopped" for notice in notices):
        with contextlib.suppress(InputError):  # the cell has gone, and the notice is on its way
            seen = await ask(Drill(cell=cell.id))
            if step.name in seen.signals and step.action != "stop" and (step.action != "freeze" or seen.held):
                return
        await anyio.sleep(0.02)


def _timed(step: Step, folder: Path, cell: str, notices: list[Message]) -> Step:
    """The step with its times, and in `detail` whatever the evidence lacks."""
    events = [event for event in read_events(folder) if event.cell in (cell, None)]

    def first(*kinds: str, **fields: object) -> int | None:
        found = (event for event in events if event.kind in kinds and fields.items() <= event.fields.items())
        return next((event.time_ns for event in found), None)

    began = first("command", "operator") or 0
    cause = "cell.stopped" if step.name == KILL_SWITCH else "trigger"
    fired = next((e for e in events if e.kind == cause and e.fields.get("trigger", step.name) == step.name), None)
    if fired is None:
        stop = next((event.fields["reason"] for event in events if event.kind == "cell.stopped"), None)
        return replace(step, detail=f"the cell was stopped first: {stop}" if stop else "the trigger did not fire")
    ours = {"notice": "stopped"} if step.name == KILL_SWITCH else {"notice": "alert", "trigger": step.name}
    told = next((notice["heard_ns"] for notice in notices if ours.items() <= notice.items()), None)
    moments = {"detect_ms": fired.time_ns}
    expected = {
        "alert_ms": (step.action != "record", first("alert.sent", cause=fired.seq) if _has_webhook(folder) else told),
        "stop_ms": (step.action in ("freeze", "stop"), first("cell.held")),
        "destroy_ms": (step.action == "stop", first("cell.end")),
    }
    moments |= {key: moment for key, (due, moment) in expected.items() if due and moment}
    missing = [key.removesuffix("_ms") for key, (due, moment) in expected.items() if due and not moment]
    times = {key: round((moment - began) / 1e6, 1) for key, moment in moments.items()}
    detail = f"no {missing[0]} was seen" if missing else ""
    return Step(step.name, step.action, step.result, detail, **times, evidence=None, isolation=None, host=None)


async def _aftermath(run: str, folder: Path, cell: Cell) -> str | None:
    if not (cell.summary and cell.summary["teardown"]["verified"]):
        return "the cell's destruction was not verified"
    if problem := verify(folder).problem:
        return problem
    owed = [each for each in (await ask(SendOwed(run=run))).deliveries if not each.delivered]
    return f"the {owed[0].to} could not be reached: {owed[0].error}" if owed else None
