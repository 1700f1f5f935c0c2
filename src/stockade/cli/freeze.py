"""`stockade freeze`: hold cells still."""

from typing import Annotated

import typer

from stockade.cli._orders import AllFlag, Names, ReasonFlag, show
from stockade.cli._output import JsonFlag
from stockade.client.warden import ask_now
from stockade.spec.document import Frozen, parse
from stockade.spec.quantities import Duration
from stockade.wire.orders import Freeze, FrozenCell


class _Flags(Frozen):
    duration: Duration | None


def command(
    names: Names = None,
    everything: AllFlag = False,
    duration: Annotated[
        str | None, typer.Option("--for", help="When the freeze expires, such as 10m. Default: 15m.")
    ] = None,
    reason: ReasonFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Pause cells, and their model calls, until `stockade thaw` or the freeze's expiry."""
    seconds = parse(_Flags, {"duration": duration}, "--for").duration
    cells = ask_now(Freeze(names=names or [], all=everything, reason=reason, seconds=seconds)).cells
    show(cells, as_json, _outcome, "No cells.")


def _outcome(row: FrozenCell) -> str:
    if row.expires_s is None or not row.held:
        return "not frozen: it is ending"
    return f"frozen; {'thaws' if row.then == 'thaw' else 'is stopped'} in {row.expires_s:.0f} s"
