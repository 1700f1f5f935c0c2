"""`stockade setup`: prepare this host."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer

from stockade.cli._output import complain
from stockade.errors import HostError, InputError, StockadeError
from stockade.spec.home import Home
from stockade.spec.hosts import named_address


def _own(name: str, undo: str) -> Any:
    return typer.Option(metavar="PATH", help=f"Use your own {name} from now on. `{undo}` undoes that.")


def command(
    microvm: Annotated[bool, typer.Option(help="Make the microVM's guest.")] = True,
    demo: Annotated[bool, typer.Option(help="End by running the bundled evaluation.")] = True,
    update: Annotated[bool, typer.Option("--update", help="Take Debian's latest security updates.")] = False,
    archive: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="A Debian mirror. Repeat it for the security one. Default: apt's."),
    ] = None,
    pack: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the tools to this file.")] = None,
    packed: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Take the tools from a file that --pack wrote.")
    ] = None,
    runsc: Annotated[str | None, _own("runsc", "pinned")] = None,
    runc: Annotated[str | None, _own("runc", "pinned")] = None,
    firecracker: Annotated[str | None, _own("Firecracker, with its jailer beside it,", "none")] = None,
) -> None:
    """Install the pinned tools, make the default image and the guest, and run a scripted evaluation. Safe to repeat."""
    if address := named_address():
        fix = "A client needs no set-up. Run this on that host, or unset STOCKADE_HOST to prepare this machine."
        raise InputError(f"STOCKADE_HOST names {address.name}, and `setup` prepares the machine that it runs on.", fix)
    if sys.platform != "linux" or os.geteuid() != 0:
        raise HostError("Setting up needs root on Linux.", "Run `sudo stockade setup`.")
    if packed and update:
        raise InputError("--from and --update both say where the tools come from.", "Give one of them.")
    if pack and not pack.absolute().parent.is_dir():
        raise InputError(f"--pack {pack}: its folder does not exist.", "Name a file in a folder that exists.")
    from stockade.assure.probe_runner import probe_program
    from stockade.client.warden import ask_now
    from stockade.host.install import Wishes, install_tools, prune_tools
    from stockade.host.pack import pack_tools
    from stockade.host.requirements import bridge_rules, requirements
    from stockade.inputs.images.default import ensure_default_image
    from stockade.tools.installed import installed_tools, read_inventory
    from stockade.wire.host import Ping

    os.umask(0o022)  # members of the warden's group run some of the tools
    home = Home.from_environment()
    if unmet := [check for check in requirements(home) if not check.ok]:
        raise HostError(" ".join(check.detail for check in unmet), " ".join(check.fix or "" for check in unmet))
    named = {"runsc": runsc, "runc": runc, "firecracker": firecracker}
    own = {name: None if word in ("pinned", "none") else Path(word) for name, word in named.items() if word}
    is_first = not read_inventory(home.tools)
    anyio.run(install_tools, home, Wishes(archive or (), packed, update, own))
    if is_first and not (firecracker or packed) and (found := shutil.which("firecracker")):
        try:
            anyio.run(install_tools, home, Wishes(own={"firecracker": Path(found)}))
            complain(f"Using {found}. `stockade setup --firecracker none` undoes that.")
        except InputError as error:
            complain(f"{error.message} QEMU is used in its place.")
    tools = installed_tools(home)
    if not (check := bridge_rules(tools.tree)).ok:
        raise HostError(check.detail, check.fix)
    for notice in tools.notices():
        complain(notice)
    probe_program()  # only root can compile it
    anyio.run(ensure_default_image)
    if microvm:
        _make_guest()
    if not ask_now(Ping()).jobs:
        prune_tools(home)
    if pack:
        complain(f"The tools are packed in {pack}, whose SHA-256 is {pack_tools(tools, pack)}.")
    complain("This host is set up. `stockade doctor` says what it can run.")
    if demo:
        run_demo = [sys.executable, "-P", "-m", "stockade", "run", "--demo", f"--log-dir={home.path / 'demo'}"]
        raise typer.Exit(subprocess.run(run_demo).returncode)


def _make_guest() -> None:
    from stockade.client.warden import ask_now
    from stockade.wire.guest import BuildGuest, CheckGuest

    try:
        ask_now(BuildGuest(), on_progress=complain)
        complain("Finding out whether a guest boots with KVM")
        ask_now(CheckGuest())
    except StockadeError as error:
        complain(f"The microVM's guest was not made, so `nested` and `vm` will not run here. {error}")
