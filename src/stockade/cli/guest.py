"""`stockade guest`: the operating system that microVMs boot."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from stockade.cli._output import FINDING, JsonFlag, print_json
from stockade.client.warden import ask_now
from stockade.engine.framing import CHUNK_BYTES
from stockade.errors import HostError, InputError
from stockade.report.terminal import console, printable
from stockade.spec.files import open_regular
from stockade.spec.policy.microvm import MAX_KERNEL_BYTES
from stockade.wire.guest import AddKernel, BuildGuest, CheckGuest, Guest, GuestStatus

command = typer.Typer(help="Build the microVM's guest, add kernels, and test KVM.")


def _show(guest: Guest, as_json: bool) -> None:
    if as_json:
        print_json(guest.as_json())
    else:
        print(printable("\n".join(_lines(guest)), lines=True))
    if isinstance(guest, GuestStatus) and guest.problem:
        raise typer.Exit(FINDING)


def _lines(guest: Guest) -> Iterator[str]:
    if root := guest.root:
        yield f"root: {root.digest} (runc {root.packages['runc']}, runsc {root.packages['runsc']})"
    yield from (f"kernel {name}: {kernel.digest} ({kernel.origin})" for name, kernel in guest.kernels.items())
    if isinstance(guest, GuestStatus):
        for name, hypervisor in guest.monitors.items():
            label = f"{name} {hypervisor.version}" if hypervisor.version else name
            yield f"{label}: {'boots a guest with KVM' if hypervisor.kvm else hypervisor.reason}"
        if problem := guest.problem:
            yield str(HostError(problem.message, problem.fix))


@command.command()
def build(
    package: Annotated[
        list[str] | None,
        typer.Option(
            help="Add packages to the guest itself, such as docker.io. Later builds keep them; '' drops them."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make the guest from the pinned tools, or bring it up to date with them. `stockade setup` does this too."""
    packages = " ".join(package).replace(",", " ").split() if package else None
    _show(
        ask_now(BuildGuest(packages=packages), on_progress=lambda text: console(stderr=True).print(printable(text))),
        as_json,
    )


@command.command("add-kernel")
def add_kernel(
    name: Annotated[str, typer.Argument(help="What a policy's `microvm.kernel` will say.")],
    file: Annotated[
        Path, typer.Argument(help="The .deb that holds the kernel, or a kernel with its drivers built in.")
    ],
    modules: Annotated[
        list[Path] | None,
        typer.Option(help="A .deb of its modules, where they are packaged apart. Repeat it for more."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Store another kernel for guests to boot."""
    with contextlib.ExitStack() as stack:
        try:
            opened = [stack.enter_context(open_regular(path)) for path in (file, *(modules or ()))]
        except OSError as error:
            fix = "Give the path of a file that you can read."
            raise InputError(f"{error.filename}: {error.strerror}.", fix) from None
        sizes = [os.fstat(each.fileno()).st_size for each in opened]
        if sum(sizes) > MAX_KERNEL_BYTES:
            raise InputError(f"{file}: larger than the limit of 1 GiB.", "Use a kernel without debug symbols.")
        body = (chunk for each in opened for chunk in iter(functools.partial(each.read, CHUNK_BYTES), b""))
        try:
            _show(ask_now(AddKernel(name=name, sizes=sizes), body=body), as_json)
        except InputError as error:
            raise InputError(f"{file}: {error.message}", error.fix) from None


@command.command()
def status(as_json: JsonFlag = False) -> None:
    """Check the guest against its digests, and say which hypervisors boot it with KVM."""
    _show(ask_now(CheckGuest()), as_json)


@command.command()
def probe(
    timeout: Annotated[float, typer.Option(help="How many seconds to give each boot.")] = 12,
    as_json: JsonFlag = False,
) -> None:
    """Boot a guest under each hypervisor again, in place of the remembered answers."""
    _show(ask_now(CheckGuest(probe_again_for_s=timeout)), as_json)
