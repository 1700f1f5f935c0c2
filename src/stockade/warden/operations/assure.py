"""What assurance needs from root's side: to stand where a cell's own helpers stand, and to read its quota."""

import math
import os
import tempfile
from pathlib import Path

from stockade.cell.microvm import jail as hypervisor_jail
from stockade.cell.network import gateway_jail
from stockade.engine import cgroups
from stockade.errors import InputError
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.assure import ProbeAnswers, ProbeFromJail, Quota, ReadQuota

_MAX_PROGRAM_BYTES = 16 << 20
_PROGRAM = "/probe"


@ProbeFromJail.handler
async def stand(warden: Warden, call: Call, asked: ProbeFromJail) -> ProbeAnswers:
    # The dialler's jail has the host's network, so this is more than a client of the warden may otherwise do.
    call.caller.require_root("run a program in a cell's jails")
    allocation = warden.find_cell(asked.cell, call.caller)[1].allocation
    with tempfile.NamedTemporaryFile(dir=allocation.directory, delete=False) as file:
        async for chunk in call.body():
            if file.write(chunk) and file.tell() > _MAX_PROGRAM_BYTES:
                raise InputError("The probe program is larger than 16 MiB.")
    program = Path(file.name)
    program.chmod(0o555)
    network = asked.position == "dialler"
    seccomp = await gateway_jail.filter_file(allocation, network=network)
    try:
        if asked.position == "hypervisor":
            argv, inherited = hypervisor_jail.jail_argv(allocation, [_PROGRAM], {_PROGRAM: program}), []
        else:
            prefix = gateway_jail.jail_argv(allocation, seccomp, network=network, read_only={_PROGRAM: program})
            argv, inherited = [*prefix, _PROGRAM], [seccomp]
        output = await allocation.run(argv, input=asked.questions.encode(), pass_fds=inherited)
    finally:
        os.close(seccomp)
        program.unlink(missing_ok=True)
    return ProbeAnswers(answers=output.decode(errors="replace"))


@ReadQuota.handler
async def quota(warden: Warden, call: Call, asked: ReadQuota) -> Quota:
    cell = warden.find_cell(asked.cell, call.caller)[1]
    top = cell.workload.directory("cpu")
    occupied = [file.parent for file in top.rglob("cgroup.procs") if file.read_text()]
    # A group is held by the tightest quota above it, and the cell by that of its loosest group.
    held = [min(_share(each) for each in (group, *group.parents) if each.is_relative_to(top)) for group in occupied]
    return Quota(processors=None if max(held, default=math.inf) == math.inf else max(held))


def _share(group: Path) -> float:
    names = ["cpu.max"] if cgroups.version() == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    words = [word for name in names if (group / name).exists() for word in (group / name).read_text().split()]
    return int(words[0]) / int(words[1]) if words and words[0].isdigit() else math.inf
