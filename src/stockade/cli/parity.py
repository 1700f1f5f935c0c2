"""`stockade parity TASK`: does it score the same here as under Docker?"""

import contextlib
import dataclasses
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from stockade.cli._output import CLEAN, FINDING, GAP, JsonFlag, PolicyFlag, complain, print_json
from stockade.errors import HostError, InputError

_SIDE = "An Inspect sandbox, an isolation, or `stockade` for the policy as it stands."


def command(
    task: Annotated[str, typer.Argument(help="An Inspect task, or a plan's file.")],
    argument: Annotated[list[str] | None, typer.Option("-T", help="NAME=VALUE for the task. Repeat it.")] = None,
    baseline: Annotated[str, typer.Option(help=_SIDE)] = "docker",
    candidate: Annotated[str, typer.Option(help=_SIDE)] = "stockade",
    replay: Annotated[Path | None, typer.Option(help="A log whose model's answers are given again.")] = None,
    model: Annotated[str | None, typer.Option(help="A model to run on both sides, in place of a replay.")] = None,
    solver: Annotated[str | None, typer.Option(help="A solver in place of the task's own.")] = None,
    sample_id: Annotated[list[str] | None, typer.Option(help="Only this sample. Repeat it.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many samples.")] = None,
    max_samples: Annotated[int | None, typer.Option(min=1, help="How many samples may run at once.")] = None,
    reruns: Annotated[int, typer.Option(min=1, max=20, help="How often a difference must come again.")] = 2,
    policy: PolicyFlag = None,
    out: Annotated[Path, typer.Option(help="Where the logs, the page and the sealed result go.")] = Path("parity"),
    as_json: JsonFlag = False,
) -> None:
    """Run a task in two sandboxes and compare the scores. Exits 1 on a real difference, and 3 if one is undecided."""
    from stockade.programme.gates.records import Receipt, keep_receipt
    from stockade.programme.parity.replay import Replay
    from stockade.programme.parity.running import Comparison, is_ours
    from stockade.programme.parity.subject import from_flags, from_plan
    from stockade.report.assurance import make_folder
    from stockade.report.page import save
    from stockade.report.parity import parity_page, print_parity

    sides = (baseline.strip().lower(), candidate.strip().lower())
    is_plan = task.lower().endswith((".yaml", ".yml", ".json"))
    if sides[0] == sides[1]:
        raise InputError(f"Both sides are {sides[0]}.", "Give --baseline and --candidate different sandboxes.")
    if model and replay:
        raise InputError("--model and --replay both say who answers.", "Give one of them.")
    if is_plan and (argument or solver or policy):
        raise InputError(
            "A plan gives its own task arguments, solver and policy.", "Leave out -T, --solver and --policy."
        )
    subject = from_plan(Path(task)) if is_plan else from_flags(task, argument or [], solver, policy)
    if model:
        subject = dataclasses.replace(subject, model=model, options=subject.options | {"model_args": {}})
    subject = dataclasses.replace(subject, options=subject.options | {"max_samples": max_samples})
    make_folder(out)
    # Hidden, since `report` and `gate` would take these logs for a measurement.
    log_dir = out.absolute() / ".parity-logs"
    with contextlib.redirect_stdout(sys.stderr):
        comparison = Comparison(subject, sides, Replay(replay) if replay else None, log_dir)
        for side in (side for side in sides if not is_ours(side)):
            complain(f"The agent's commands will also run under {side}, outside Stockade's boundaries.")
        result = comparison.run(sample_id or [], limit, reruns, complain)
    save(page := out.absolute() / f"parity-{time.strftime('%Y%m%d-%H%M%S')}.html", parity_page(result))
    stated, sealed = result.model_dump(mode="json"), None
    try:
        sealed = keep_receipt(Receipt(kind="parity", scope=subject.scope, result=stated), out.absolute())
    except HostError as error:
        complain(f"The result could not be sealed, so no gate can use it. {error}")
    if as_json:
        print_json(stated | {"outcome": result.outcome, "page": str(page), "sealed": sealed and str(sealed)})
    else:
        print_parity(result)
        print(f"Page: {page.as_uri()}")
    raise typer.Exit({"pass": CLEAN, "fail": FINDING, "gap": GAP}[result.outcome])
