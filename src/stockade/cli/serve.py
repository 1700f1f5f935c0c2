"""`stockade serve`: run the warden in the foreground, for users who are not root."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from stockade.errors import HostError, InputError

_UNIT = """\
[Unit]
Description=Stockade's warden

[Service]
Environment={home}
ExecStart={command}
Restart=on-failure
RestartSec=5
# The warden destroys its cells and seals their evidence before it leaves.
KillMode=mixed
TimeoutStopSec=120
LimitNOFILE=1048576
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"""


def command(
    group: Annotated[
        str | None, typer.Option(help="Whose members may use it. Default: `stockade`, if it exists.")
    ] = None,
    unit: Annotated[bool, typer.Option("--unit", help="Print a systemd unit that does this, and exit.")] = False,
    stdio: Annotated[
        bool,
        typer.Option("--stdio", help="Join standard input and output to the warden. A client runs this from afar."),
    ] = False,
    also_at: Annotated[
        Path | None, typer.Option(help="A second socket, for containers that must see nothing else of the home.")
    ] = None,
) -> None:
    """Run the warden until it is stopped. Root needs none: its commands start one by themselves."""
    import grp

    from stockade.client.launcher import listening, warden_command, warden_environment
    from stockade.spec.home import Home

    home = Home.from_environment()
    if stdio:
        from stockade.client.relay import relay

        if group or unit or also_at:
            raise InputError("--stdio goes with no other flag.", "Leave the others out.")
        relay(home)
        return
    more = ["--also-at", str(also_at.absolute())] if also_at else []
    if unit:
        words = [sys.executable, "-P", "-m", "stockade", "serve", *(["--group", group] if group else []), *more]
        print(_UNIT.format(home=_quoted(f"STOCKADE_HOME={home.path}"), command=" ".join(map(_quoted, words))), end="")
        return
    if os.geteuid() != 0:
        raise HostError("The warden runs as root.", "Run `sudo stockade serve`.")
    try:
        options = ["--group-id", str(grp.getgrnam(group or "stockade").gr_gid)]
    except KeyError:
        if group:
            raise InputError(f"There is no group `{group}`.", f"Run `sudo groupadd --system {group}`.") from None
        options = []
        print("There is no group `stockade`, so only root can use this warden; see --group.", file=sys.stderr)
    if listening(home):
        fix = "Stop it first. One that started by itself leaves after 30 idle seconds."
        raise HostError(f"A warden is already listening at {home.socket}.", fix)
    argv = warden_command(home, *options, *more)
    os.execve(argv[0], argv, warden_environment(home))


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n") + '"'
