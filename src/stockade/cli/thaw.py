"""`stockade thaw`: let frozen cells go on."""

from stockade.cli._orders import AllFlag, Names, ReasonFlag, show
from stockade.cli._output import JsonFlag
from stockade.client.warden import ask_now
from stockade.wire.orders import Thaw


def command(
    names: Names = None, everything: AllFlag = False, reason: ReasonFlag = None, as_json: JsonFlag = False
) -> None:
    """Let frozen cells go on from where they were."""
    cells = ask_now(Thaw(names=names or [], all=everything, reason=reason)).cells
    show(cells, as_json, lambda row: row.state, "No cell was frozen.")
