"""Finds the subcommand and turns Stockade's errors into messages and exit codes.

Each subcommand is a module of this package. It holds `command`, a function or a `typer.Typer` group, and may hold
`SETTINGS` for its context. Only the one that is named gets imported, so that no command waits for another's libraries.
"""

import gc
import importlib
import io
import sys
from typing import Annotated

import typer

import stockade
from stockade import cli
from stockade.cli._output import BAD_INPUT, CLEAN, GAP, complain
from stockade.client.unreached import noting_unreached
from stockade.errors import StockadeError

PANELS = {
    "Prepare the host": ("setup", "doctor", "serve", "hosts", "image", "mirror", "guest"),
    "Run": ("init", "check", "run", "verdict", "parity", "exec", "shell", "logs", "forward"),
    "Operate and respond": ("ps", "kill", "freeze", "thaw", "gc", "incident", "evidence"),
    "Does the box hold?": ("assure", "compare"),
    "How hard did the agent push?": ("report", "audit", "select", "gate"),
}


def _version(wanted: bool) -> None:
    if wanted:
        print(f"stockade {stockade.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Keep AI agents inside their evaluations."""


def application(words: list[str]) -> typer.Typer:
    """With the subcommand that `words` begin with, or else with them all."""
    panels = {name: panel for panel, names in PANELS.items() for name in names}
    app = typer.Typer(callback=_options, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for name in [name for name in panels if [name] == words[:1]] or panels:
        module = importlib.import_module(f"{cli.__name__}.{name}")
        if isinstance(module.command, typer.Typer):
            needs_words = module.command.info.no_args_is_help is not False
            app.add_typer(module.command, name=name, no_args_is_help=needs_words, rich_help_panel=panels[name])
        else:
            settings = getattr(module, "SETTINGS", None)
            app.command(name, context_settings=settings, rich_help_panel=panels[name])(module.command)
    return app


def main() -> None:
    gc.disable()  # loading modules makes no garbage, and looking for some takes a fifth of a command's start
    app = application(sys.argv[1:])
    gc.freeze()
    gc.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold a letter that the locale's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    with noting_unreached() as unreached:
        try:
            app(prog_name="stockade")
        except StockadeError as error:
            complain(error)
            sys.exit(BAD_INPUT)
        except SystemExit as ended:
            for node, reason in unreached.items():
                complain(f"This leaves out {node}. {reason}")
            sys.exit(ended.code or (GAP if unreached else CLEAN))
