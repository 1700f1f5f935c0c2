"""A run lasts as long as the connection that opened it."""

import contextlib
from typing import Annotated, Any

from pydantic import Field

from stockade.cell.microvm.choice import auto_isolation
from stockade.cell.microvm.store import GuestStore
from stockade.cell.network.gateway import RunState
from stockade.cell.waiting import in_thread
from stockade.engine.framing import Message
from stockade.errors import InputError
from stockade.evidence.minimise import minimise
from stockade.images.store import Store
from stockade.spec.document import Frozen
from stockade.spec.policy.microvm import Isolation
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.policy_files import MAX_POLICY_FILES_BYTES
from stockade.tools.installed import installed_tools
from stockade.warden.call import Call
from stockade.warden.run import LiveRun, new_run_id
from stockade.warden.supervision.run_supervisor import RunSupervisor
from stockade.warden.warden import Warden
from stockade.wire.requests import OpenRun


class _Result(Frozen):
    run: str
    cell: str
    digests: tuple[Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")], ...] = Field(max_length=1000)
    flag_out: bool
    limits: dict[str, float | None]
    scores: dict[str, Any]


async def choose_isolation(warden: Warden, policy: Policy) -> tuple[Isolation, list[str]]:
    if policy.isolation != "auto":
        return policy.isolation, []
    return await auto_isolation(GuestStore(warden.home), lambda: warden.ledger.allocation("KVM probe"), policy.microvm)


async def open_run(warden: Warden, call: Call) -> Message:
    """The body holds the gateway's supplies. A second END closes the run, and the answer comes once it is sealed."""
    asked = call.parse(OpenRun)
    policy, notices = warden.limit(asked.policy)
    policy_files = bytearray()
    async for chunk in call.body():
        policy_files += chunk
        if len(policy_files) > MAX_POLICY_FILES_BYTES:
            raise InputError("The run's recorded responses and secrets are too large.", "Use a smaller HAR file.")
    untried = installed_tools(warden.home).notices()
    isolation, passed_over = await choose_isolation(warden, policy)
    notices = [*notices, *passed_over, *untried]
    name = new_run_id()
    conditions = asked.conditions | {"isolation": isolation} | ({"passed_over": passed_over} if passed_over else {})
    conditions |= {"untried_tools": untried} if untried else {}
    with contextlib.ExitStack() as stack:
        # Recorded responses can be large, and parsing them here would hold up every cell.
        gateways = await in_thread(
            lambda: stack.enter_context(contextlib.closing(RunState(policy, warden.home, bytes(policy_files))))
        )
        async with RunSupervisor(warden.home, name, policy, conditions, call.uid) as run_supervisor:
            stated = "memory" in asked.policy.budgets.model_fields_set
            stores = Store(warden.home), GuestStore(warden.home)
            run = LiveRun(
                name,
                call.uid,
                policy,
                isolation,
                stated,
                *stores,
                warden.ledger,
                warden.memory,
                run_supervisor,
                gateways,
            )
            warden.runs[name] = run
            try:
                held = policy.model_dump(mode="json", exclude={"response"})
                call.push({"ready": {"run": name, "isolation": isolation, "policy": held, "notices": notices}})
                await call.end_of_lease()
            finally:
                try:
                    await run.close()
                finally:
                    del warden.runs[name]
    return {"run": name, "head": run_supervisor.head, "evidence": str(warden.home.evidence / name)}


async def keep_result(warden: Warden, call: Call) -> Message:
    """A sample's scores are final only once its cell has ended. Each cell gets one say, so none can be revised."""
    told = call.parse(_Result)
    run = warden.runs.get(told.run)
    if not run or call.uid not in (0, run.uid) or told.cell not in run.gone or told.cell in run.scored:
        raise InputError(f"No open run of yours has an ended cell {told.cell} that awaits its result.")
    run.scored.add(told.cell)
    fields = {"digests": list(told.digests), "flag_out": told.flag_out}
    fields |= minimise({"limits": told.limits, "scores": told.scores})
    run.run_supervisor.record.add(told.cell, "harness.result", fields, ring="harness")
    return {}


OPERATIONS = {"run.open": open_run, "run.result": keep_result}
