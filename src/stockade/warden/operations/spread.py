"""What a client asks of one node among many."""

from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.spread import Locate, Located, Shared, ShareRun


@ShareRun.handler
async def share(warden: Warden, call: Call, asked: ShareRun) -> Shared:
    run = warden.find_run(asked.run, call.caller)
    for first in (each for each in asked.news if each.kind == "canary"):
        run.gateways.canaries.setdefault(first.value.upper(), (first.cell, first.detail))
    return run.run_supervisor.share(asked)


@Locate.handler
async def locate(warden: Warden, call: Call, asked: Locate) -> Located:
    runs = [warden.runs[name].run_supervisor for name in asked.names if name in warden.runs]
    live, remains = {*warden.runs, *warden.cells}, warden.remains

    def is_here(name: str) -> bool:
        return name in live or bool(remains.disks.find(name, call.caller) or remains.output.find(name, call.caller))

    return Located(names=list(filter(is_here, asked.names)), spread=[run.spread for run in runs if run.spread])
