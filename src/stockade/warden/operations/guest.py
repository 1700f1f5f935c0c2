"""Builds the microVM's guest, takes in other kernels, and says what this host can boot."""

import asyncio
import functools
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeInt, StringConstraints

from stockade.cell.microvm import choice
from stockade.cell.microvm.kernel import add_kernel
from stockade.cell.microvm.root_disk import build_root, current_root
from stockade.cell.microvm.store import GuestStore, Kernel, Root, file_digest
from stockade.cell.microvm.tool_runner import ToolRunner
from stockade.errors import HostError, InputError
from stockade.spec.cell.cell import Name
from stockade.spec.document import Frozen
from stockade.spec.policy.microvm import MAX_KERNEL_BYTES, STOCK_KERNEL
from stockade.tools.installed import installed_tools
from stockade.warden.call import Call

if TYPE_CHECKING:
    from stockade.warden.warden import Warden

PackageName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9+.-]{1,100}$")]

_changing = asyncio.Lock()


class BuildGuest(Frozen):
    packages: tuple[PackageName, ...] | None = Field(None, max_length=200)  # None keeps those of the last build


class AddKernel(Frozen):
    name: Name
    sizes: tuple[NonNegativeInt, ...] = Field(min_length=1, max_length=8)  # of the files that the body holds, in order


class Status(Frozen):
    afresh: bool = False
    timeout_s: float = Field(choice.PROBE_TIMEOUT_S, gt=0, le=3600)


async def build(warden: "Warden", call: Call) -> dict[str, Any]:
    call.require_root("build the guest")
    packages, store = call.parse(BuildGuest).packages, GuestStore(warden.home)

    async def say(text: str) -> None:
        await call.note({"progress": text})

    async with _changing, warden.ledger.allocation("guest build") as allocation:
        store.records()  # if one cannot be read, refuse before anything changes
        runner, earlier = ToolRunner(allocation), store.load("root", Root)
        if packages is None:
            packages = earlier.extra_packages if earlier else ()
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


async def take_kernel(warden: "Warden", call: Call) -> dict[str, Any]:
    call.require_root("add a guest kernel")
    asked, store = call.parse(AddKernel), GuestStore(warden.home)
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


async def status(warden: "Warden", call: Call) -> dict[str, Any]:
    """`problem` says why no microVM can start at all. `hypervisor` is the one that boots with KVM, if any does."""
    request, store = call.parse(Status), GuestStore(warden.home)
    if request.afresh:
        call.require_root("probe KVM again")
    result: dict[str, Any] = {"root": None, "kernels": {}, "problem": None, "monitor": None, "monitors": {}}
    try:
        result |= _describe(store)
        store.kernel(STOCK_KERNEL)
        tools = installed_tools(warden.home)
        records: list[Root | Kernel] = [current_root(store, tools), *store.kernels().values()]
        for record in records:
            if not await asyncio.to_thread(store.intact, record):
                raise HostError(
                    "A file of the guest does not match its digest.",
                    "Run `sudo stockade guest build`, and add your own kernels again.",
                )
    except HostError as error:
        return result | {"problem": {"message": error.message, "fix": error.fix}}
    allocate = functools.partial(warden.ledger.allocation, "KVM probe")
    timeout_s = request.timeout_s if request.afresh else choice.PROBE_TIMEOUT_S
    for name in choice.HYPERVISORS:
        entry: dict[str, Any] = {"version": None, "kvm": False}
        try:
            hypervisor = choice.installed(name, tools)
            entry["version"] = hypervisor.version
            failure = await choice.kvm_failure(store, allocate, hypervisor, afresh=request.afresh, timeout_s=timeout_s)
            entry |= {"kvm": failure is None, "reason": failure}
        except HostError as error:
            entry["reason"] = f"{error.message} {error.fix}"
        result["monitors"][name] = entry
        result["monitor"] = result["monitor"] or (name if entry["kvm"] else None)
    return result


def _describe(store: GuestStore) -> dict[str, Any]:
    root = store.load("root", Root)
    return {
        "root": root and {"digest": f"sha256:{root.disk}", "packages": root.packages},
        "kernels": {
            name: {"digest": f"sha256:{kernel.image}", "origin": kernel.origin}
            for name, kernel in store.kernels().items()
        },
    }


OPERATIONS = {"guest.build": build, "guest.add_kernel": take_kernel, "guest.status": status}
