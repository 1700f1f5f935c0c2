"""Starts an engine on the host, for the `gvisor` and `container` isolations.

It gets PID, mount and network namespaces of its own, so its end takes every process, mount and link of the cell along.
"""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Awaitable
from pathlib import Path

from stockade import engine
from stockade.cell.allocation import Allocation
from stockade.cell.init_binary import init_binary
from stockade.cell.launch import EngineSpec, Launch, Layout
from stockade.cell.runtimes import RUNSC_FLAGS
from stockade.cell.storage.loop_devices import loop_device
from stockade.cell.waiting import closed_with, in_thread
from stockade.engine import linux
from stockade.engine.disks import SCRATCH
from stockade.engine.network import ip

_ENGINE_MEMORY, _ENGINE_THREADS = 512 << 20, 4096
# A shell is PID 1, since it reaps what the runtimes leave behind and costs next to nothing.
_NAMESPACES = ("--mount", "--pid", "--ipc", "--uts", "--fork", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit')


async def launch(
    allocation: Allocation,
    engine_spec: EngineSpec,
    outer_network: int,
    scratch: Awaitable[Path],
    stack: contextlib.AsyncExitStack,
) -> Launch:
    runtimes = {
        name: [str(allocation.tools.program(name)), *(RUNSC_FLAGS if name == "runsc" else ())]
        for name in engine_spec.runtimes
    }
    own = allocation.cgroup.child("engine", memory=_ENGINE_MEMORY, processes=_ENGINE_THREADS, cpus=2)
    workload = allocation.cgroup.child("workload")
    hub = await in_thread(lambda: closed_with(stack, linux.new_network()))
    channel, far = socket.socketpair()
    stack.enter_context(channel)
    log = allocation.directory / "engine.log"
    argv = ["nsenter", f"--net=/proc/self/fd/{hub}", "unshare", *_NAMESPACES, "stockade-cell"]
    argv += [sys.executable, "-I", "-S", str(Path(engine.__file__).with_name("__main__.py")), engine_spec.task]
    argv += [str(allocation.tools.folder), str(allocation.home.path / "programs")]
    with far, log.open("wb") as complaints:
        process = await allocation.spawn(argv, own, stdin=far, stderr=complaints, pass_fds=[hub])

    link = [f"link add cell0 type veth peer name uplink netns /proc/self/fd/{hub}"]
    await in_thread(lambda: ip(link, namespace=outer_network, lend=[hub]))
    layers = []
    for disk in engine_spec.disks:
        layers.append(stack.enter_context(loop_device(disk, read_only=True)))
        await asyncio.sleep(0)  # there may be 2,000, and other cells' deadlines are kept on this loop
    layout = Layout(
        init=str(await asyncio.to_thread(init_binary, allocation.home)),
        scratch=stack.enter_context(loop_device(await scratch, read_only=False)),
        layers=layers,
        packs={},
        cgroup=workload.path,
        runtimes=runtimes,
        id_base=allocation.id_base,
        guest=False,
        kept=stack.enter_context(loop_device(engine_spec.kept, read_only=True)) if engine_spec.kept else None,
        cache=stack.enter_context(loop_device(engine_spec.cache, read_only=False)) if engine_spec.cache else None,
    )

    def last_words() -> str:
        said = log.read_text(errors="replace").strip().splitlines()[-1:]
        return (
            "its engine ran out of memory" if own.oom_kills() else ": ".join(["its engine was killed or failed", *said])
        )

    facts = {"runtimes": {name: allocation.tools.parts[name].version for name in runtimes}, "emulated": False}
    return Launch(channel, layout, workload, facts, last_words, process, flush=lambda: _flush(process.pid))


def _flush(pid: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        directory = os.open(f"/proc/{pid}/root{SCRATCH}", os.O_RDONLY)
        try:
            linux.libc.syncfs(directory)
        finally:
            os.close(directory)
