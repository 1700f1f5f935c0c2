"""Says which of some file names an image holds, without mounting it or starting a cell."""

from stockade.cell.build_allocation import within_budgets
from stockade.images.store import Store
from stockade.images.unpack import names_in
from stockade.spec.policy.build import BuildBudgets
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.images import MAX_FOLDERS, HeldFiles, LookForFiles


@LookForFiles.handler
async def holds(warden: Warden, call: Call, asked: LookForFiles) -> HeldFiles:
    store = Store(warden.home, call.caller.uid)
    image = store.resolve(asked.reference)
    on_path = [each for entry in image.config.env if entry.startswith("PATH=") for each in entry[5:].split(":")]
    folders = [each for each in (*asked.folders, *on_path[:MAX_FOLDERS]) if each[:1] == "/" and "\0" not in each]
    with store.holding(layers=image.record.layers):
        async with (
            warden.ledger.allocation(f"a look into {image.reference}") as allocation,
            within_budgets(allocation, BuildBudgets(wall_clock=60), f"A look into {image.reference}") as resources,
        ):
            names = await names_in(resources, image.disks, [each[:4096] for each in folders], image.reference)
    return HeldFiles(names=sorted(names.intersection(asked.names)), runsc=allocation.tools.parts["runsc"].version)
