"""Says which of some file names an image holds, without mounting it or starting a cell."""

import subprocess
from typing import TYPE_CHECKING

from pydantic import Field

from stockade.engine.framing import Message
from stockade.errors import HostError
from stockade.images.store import Store
from stockade.spec.cell.cell import GuestPath
from stockade.spec.document import Frozen
from stockade.warden.call import Call

if TYPE_CHECKING:
    from stockade.warden.warden import Warden

_MAX_FOLDERS = 32
_MAX_SECONDS = 20
# $0 is dump.erofs, and the arguments are folders. It exits 0 for a folder that is not there.
_LIST = f"""for folder; do "$0" --ls --path="$folder" /dev/fd/3 2>/dev/null; done 3<&0 | head -c {8 << 20}"""


class _Question(Frozen):
    reference: str
    names: frozenset[str] = Field(max_length=256)
    folders: tuple[GuestPath, ...] = Field(max_length=_MAX_FOLDERS)  # besides those on the image's PATH


async def holds(warden: "Warden", call: Call) -> Message:
    asked = call.parse(_Question)
    image = Store(warden.home).resolve(asked.reference)
    on_path = [each for entry in image.config.env if entry.startswith("PATH=") for each in entry[5:].split(":")]
    folders = dict.fromkeys([*asked.folders, *(each for each in on_path[:_MAX_FOLDERS] if each.startswith("/"))])
    async with warden.ledger.allocation(f"a look into {image.reference}") as allocation:
        # An image's content is a stranger's, so what parses it has no privileges, no network and no host files.
        argv = [
            *allocation.tools.tree.inside(),
            "setpriv",
            f"--reuid={allocation.id_base}",
            f"--regid={allocation.id_base}",
        ]
        argv += ["--clear-groups", "--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]
        argv += ["timeout", str(_MAX_SECONDS), "sh", "-c", _LIST, "dump.erofs", *folders]
        with image.disk.open("rb") as disk:
            process = await allocation.spawn(argv, stdin=disk, stdout=subprocess.PIPE)
        listing, _ = await process.communicate()
    if process.returncode:
        raise HostError(f"The files of {image.reference} could not be listed.", "Run `stockade doctor`.")
    # An entry is its inode, its type and its name.
    rows = (line.split(maxsplit=2) for line in listing.decode(errors="replace").splitlines())
    names = sorted(asked.names & {row[2] for row in rows if len(row) == 3 and row[0].isdigit()})
    return {"names": names, "runsc": allocation.tools.parts["runsc"].version}  # what the names mean depends on it


OPERATIONS = {"image.holds": holds}
