"""Builds the microVM's guest, takes in other kernels, and says what this host can boot."""

import asyncio
import functools

from stockade.cell.microvm import choice
from stockade.cell.microvm.kernel import add_kernel
from stockade.cell.microvm.root_disk import build_root, current_root
from stockade.cell.microvm.store import GuestStore, Kernel, Root, file_digest
from stockade.cell.microvm.tool_runner import ToolRunner
from stockade.errors import HostError, InputError
from stockade.spec.policy.microvm import MAX_KERNEL_BYTES, STOCK_KERNEL, HypervisorName
from stockade.tools.installed import installed_tools
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.guest import (
    AddKernel,
    BuildGuest,
    CheckGuest,
    Guest,
    GuestKernel,
    GuestRoot,
    GuestStatus,
    HypervisorStatus,
    Problem,
)

_changing = asyncio.Lock()


@BuildGuest.handler
async def build(warden: Warden, call: Call, asked: BuildGuest) -> Guest:
    call.caller.require_root("build the guest")
    packages, store = asked.packages, GuestStore(warden.home)

    async def say(text: str) -> None:
        call.progress(text)

    async with _changing, warden.ledger.allocation("guest build") as allocation:
        store.records()  # if one cannot be read, refuse before anything changes
        runner, earlier = ToolRunner(allocation), store.load("root", Root)
        if packages is None:
            packages = list(earlier.extra_packages) if earlier else []
        await build_root(runner, store, tuple(sorted(set(packages))), say)
        kernel = store.load(f"kernel-{STOCK_KERNEL}", Kernel)
        sound = kernel is not None and await asyncio.to_thread(store.intact, kernel)
        if not (kernel and sound and kernel.origin.startswith("sha256:")):  # one that the operator gave is kept
            files = sorted(allocation.tools.tree.kernel_packages.iterdir())
            name, version, _ = next(file.name for file in files if file.name.startswith("linux-image-")).split("_")
            if not (kernel and sound and kernel.origin == f"{name}={version}"):
                await say(f"Preparing the guest's kernel, {name}")
                await add_kernel(runner, store, STOCK_KERNEL, files, f"{name}={version}")
        store.prune()
    return _describe(store)


@AddKernel.handler
async def take_kernel(warden: Warden, call: Call, asked: AddKernel) -> Guest:
    call.caller.require_root("add a guest kernel")
    store = GuestStore(warden.home)
    async with _changing, warden.ledger.allocation("guest kernel") as allocation:
        received = allocation.directory / "received"
        with received.open("w+b") as file:
            async for chunk in call.body():
                file.write(chunk)
                if file.tell() > MAX_KERNEL_BYTES:
                    raise InputError("The kernel is larger than the limit of 1 GiB.", "Use one without debug symbols.")
            file.seek(0)
            files = [allocation.directory / f"file-{number}" for number in range(len(asked.sizes))]
            for path, size in zip(files, asked.sizes, strict=True):
                await asyncio.to_thread(path.write_bytes, await asyncio.to_thread(file.read, size))
        store.records()  # if one cannot be read, refuse before anything changes
        origin = "sha256:" + await asyncio.to_thread(file_digest, received)
        try:
            await add_kernel(ToolRunner(allocation), store, asked.name, files, origin)
        finally:
            store.prune()
    return _describe(store)


@CheckGuest.handler
async def status(warden: Warden, call: Call, asked: CheckGuest) -> GuestStatus:
    store, guest = GuestStore(warden.home), Guest(root=None, kernels={})
    if asked.probe_again_for_s:
        call.caller.require_root("probe KVM again")
    try:
        guest = _describe(store)
        store.kernel(STOCK_KERNEL)
        records: list[Root | Kernel] = [current_root(store, installed_tools(warden.home)), *store.kernels().values()]
        for record in records:
            if not await asyncio.to_thread(store.intact, record):
                raise HostError(
                    "A file of the guest does not match its digest.",
                    "Run `sudo stockade guest build`, and add your own kernels again.",
                )
    except HostError as error:
        problem = Problem(message=error.message, fix=error.fix)
        return GuestStatus(root=guest.root, kernels=guest.kernels, problem=problem, monitor=None, monitors={})
    tried: dict[str, HypervisorStatus] = {
        name: await _try_kvm(warden, store, name, asked.probe_again_for_s) for name in choice.HYPERVISORS
    }
    chosen = next((name for name, each in tried.items() if each.kvm), None)
    return GuestStatus(root=guest.root, kernels=guest.kernels, problem=None, monitor=chosen, monitors=tried)


async def _try_kvm(
    warden: Warden, store: GuestStore, name: HypervisorName, again_for_s: float | None
) -> HypervisorStatus:
    allocate, version = functools.partial(warden.ledger.allocation, "KVM probe"), None
    try:
        hypervisor = choice.installed(name, installed_tools(warden.home))
        version, timeout_s = hypervisor.version, again_for_s or choice.PROBE_TIMEOUT_S
        failure = await choice.kvm_failure(store, allocate, hypervisor, afresh=bool(again_for_s), timeout_s=timeout_s)
    except HostError as error:
        failure = f"{error.message} {error.fix}"
    return HypervisorStatus(version=version, kvm=failure is None, reason=failure)


def _describe(store: GuestStore) -> Guest:
    root = store.load("root", Root)
    return Guest(
        root=GuestRoot(digest=f"sha256:{root.disk}", packages=root.packages) if root else None,
        kernels={
            name: GuestKernel(digest=f"sha256:{kernel.image}", origin=kernel.origin)
            for name, kernel in store.kernels().items()
        },
    )
