"""A run lasts as long as the request that opened it."""

import contextlib

from stockade.cell.microvm.choice import auto_isolation
from stockade.cell.microvm.store import GuestStore
from stockade.cell.network.gateway import RunState
from stockade.cell.waiting import in_thread
from stockade.errors import InputError
from stockade.evidence.minimise import minimise
from stockade.images.store import Store
from stockade.spec.policy.host_policy import read_host_policy
from stockade.spec.policy.microvm import Isolation
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.policy_files import MAX_POLICY_FILES_BYTES
from stockade.tools.installed import installed_tools
from stockade.warden.call import Call
from stockade.warden.run import LiveRun, new_run_id
from stockade.warden.supervision.run_supervisor import RunSupervisor
from stockade.warden.warden import Warden
from stockade.wire.message import Done
from stockade.wire.runs import KeepResult, OpenRun, RunOpened


async def choose_isolation(warden: Warden, policy: Policy) -> tuple[Isolation, list[str]]:
    if policy.isolation != "auto":
        return policy.isolation, []
    return await auto_isolation(GuestStore(warden.home), lambda: warden.ledger.allocation("KVM probe"), policy.microvm)


@OpenRun.handler
async def open_run(warden: Warden, call: Call, asked: OpenRun) -> Done:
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

    def run_state() -> RunState:
        ceiling = read_host_policy(warden.home)
        return RunState(policy, warden.home, bytes(policy_files), ceiling.egress if ceiling else None)

    with contextlib.ExitStack() as stack:
        # Recorded responses can be large, and parsing them here would hold up every cell.
        gateways = await in_thread(lambda: stack.enter_context(contextlib.closing(run_state())))
        if policy.egress.package_sources:
            conditions["package_sources"] = gateways.package_sources()
        allowance = warden.allowance(call.caller)
        async with RunSupervisor(warden.home, name, policy, conditions, call.caller.uid, allowance) as run_supervisor:
            stated = "memory" in asked.policy.budgets.model_fields_set
            stores = Store(warden.home, call.caller.uid), GuestStore(warden.home)
            run = LiveRun(
                name,
                call.caller.uid,
                policy,
                isolation,
                stated,
                *stores,
                warden.ledger,
                warden.memory,
                warden.remains,
                run_supervisor,
                gateways,
            )
            warden.runs[name] = run
            try:
                held = policy.model_dump(mode="json", exclude={"response"})
                call.ready(RunOpened(run=name, isolation=isolation, policy=held, notices=notices))
                await call.end_of_lease()
            finally:
                try:
                    await run.close()
                finally:
                    del warden.runs[name]
    return Done()


@KeepResult.handler
async def keep_result(warden: Warden, call: Call, asked: KeepResult) -> Done:
    run = warden.runs.get(asked.run)
    if not run or not call.caller.may_use(run.uid) or asked.cell not in run.gone or asked.cell in run.scored:
        raise InputError(f"No open run of yours has an ended cell {asked.cell} that awaits its result.")
    run.scored.add(asked.cell)
    fields = {"digests": list(asked.digests), "flag_out": asked.flag_out}
    fields |= minimise({"limits": asked.limits, "scores": asked.scores})
    run.run_supervisor.record.add(asked.cell, "harness.result", fields, ring="harness")
    return Done()
