"""`stockade exec`: one command in a fresh cell."""

from pathlib import Path
from typing import Annotated

import typer

from stockade.cli._commands import STOPPED, ServiceFlag, UserFlag, exit_with
from stockade.cli._output import PolicyFlag, complain
from stockade.engine.framing import Message
from stockade.errors import HostError, InputError

SETTINGS = {"allow_interspersed_args": False}


def command(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    isolation: Annotated[str | None, typer.Option(help="nested, vm, gvisor, container or auto.")] = None,
    policy: PolicyFlag = None,
    image: Annotated[str | None, typer.Option(help="Default: stockade/default.")] = None,
    compose: Annotated[Path | None, typer.Option(help="A compose file or a Dockerfile.")] = None,
    service: ServiceFlag = None,
    user: UserFlag = None,
    env: Annotated[list[str] | None, typer.Option("--env", "-e", help="NAME=VALUE. Nothing else enters.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds until the command is killed.")] = None,
    terminal: Annotated[bool, typer.Option("--tty", "-t", help="Give the command a terminal.")] = False,
) -> None:
    """Run one command in a fresh cell. Exits with its status, 124 if it was stopped, or 125 if Stockade failed."""

    async def work() -> int:
        import os

        from stockade.api.run import run_under
        from stockade.cli._streams import attach
        from stockade.spec.document import parse
        from stockade.spec.plan.loading import load_policy
        from stockade.spec.policy.policy import Policy
        from stockade.wire.cells import Exec

        stated = load_policy(policy)
        if isolation:
            stated = stated.model_copy(
                update={"isolation": parse(Policy, {"isolation": isolation}, "--isolation").isolation}
            )
        if bare := [pair for pair in env or [] if "=" not in pair]:
            raise InputError(f"--env {bare[0]} has no value.", f"Write --env {bare[0]}=VALUE.")
        if terminal and not os.isatty(0):
            raise InputError("--tty needs a terminal on standard input.", "Leave it out.")
        variables = [(name, value) for name, _, value in (pair.partition("=") for pair in env or [])]
        async with run_under(stated) as run:
            chosen = [f"Isolation: {run.isolation}."] if stated.isolation == "auto" else []
            for notice in (*chosen, *run.notices):
                complain(notice)
            async with run.cell(image, compose_file=compose, on_notice=_tell) as cell:
                if cell.facts["emulated"]:
                    complain("This microVM is emulated, and emulation is not a security boundary.")
                asked = Exec(cell=cell.id, service=service, user=user, command=words, env=variables, timeout_s=timeout)
                status = await attach(asked, terminal=terminal)
        assert cell.summary
        if not cell.summary["teardown"]["verified"]:
            raise HostError(f"The destruction of cell {cell.id} is not verified.", "Run `stockade gc`.")
        if stop := cell.summary["stop"]:
            complain(f"Cell {cell.id} was stopped: {stop['reason']}.")
            return STOPPED
        return status

    exit_with(work)


def _tell(notice: Message) -> None:
    match notice["notice"]:
        case "policy":
            complain(notice["reason"])
        case "queued":
            complain("Waiting: this host's memory is committed to other cells.")
        case "alert":
            complain(f"Alert: {notice['trigger']}: {notice['detail']}")
        case "frozen":
            complain(f"Cell {notice['cell']} is frozen: {notice['reason']}. `stockade thaw` lets it go on.")
