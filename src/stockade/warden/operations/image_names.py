"""Says which of some file names an image holds, without mounting it or starting a cell."""

import subprocess

from stockade.errors import HostError
from stockade.images.store import Store
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.images import MAX_FOLDERS, HeldFiles, LookForFiles

_MAX_SECONDS = 20
# $0 is dump.erofs, and the arguments are folders. It exits 0 for a folder that is not there.
_LIST = f"""for folder; do "$0" --ls --path="$folder" /dev/fd/3 2>/dev/null; done 3<&0 | head -c {8 << 20}"""


@LookForFiles.handler
async def holds(warden: Warden, call: Call, asked: LookForFiles) -> HeldFiles:
    image = Store(warden.home).resolve(asked.reference)
    on_path = [each for entry in image.config.env if entry.startswith("PATH=") for each in entry[5:].split(":")]
    folders = dict.fromkeys([*asked.folders, *(each for each in on_path[:MAX_FOLDERS] if each.startswith("/"))])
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
    names = sorted(set(asked.names) & {row[2] for row in rows if len(row) == 3 and row[0].isdigit()})
    return HeldFiles(names=names, runsc=allocation.tools.parts["runsc"].version)
