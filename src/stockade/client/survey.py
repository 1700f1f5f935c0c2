"""Asks every known host how it stands, all at once."""

from typing import Literal

import anyio

from stockade.client.known_hosts import KeyChangedError, KnownHost, meet
from stockade.client.remote import Remote
from stockade.client.transport import remote_at
from stockade.client.warden import ask
from stockade.errors import HostError, StockadeError
from stockade.evidence.holds import Hold
from stockade.spec.document import Frozen
from stockade.spec.host_note import read_note
from stockade.spec.hosts import address_from, kept_homes, named_address, named_cluster
from stockade.wire.guest import CheckGuest
from stockade.wire.host import Held

_PATIENCE_S = 120


class HostRow(Frozen):
    host: str
    state: Literal["ready", "out of use", "key changed", "unreached"]
    detail: str | None = None
    key: str | None = None
    release: str | None = None
    protocol: int | None = None
    kernel: str | None = None
    isolations: tuple[str, ...] = ()
    cells: int | None = None
    queued: int | None = None
    load: float | None = None
    processors: int | None = None
    memory_bytes: int | None = None
    reserved_bytes: int | None = None


async def survey() -> list[HostRow]:
    """Each is reached as it was last time. What STOCKADE_HOST names counts as known."""
    remotes = {}
    for name, home in kept_homes().items():
        remotes[name] = remote_at(address_from(note.address if (note := read_note(name)) else name, str(home.path)))
    rows: list[HostRow] = []
    if cluster := named_cluster():
        from stockade.client.cluster.nodes import nodes_of

        try:
            remotes |= {node.name: node for node in await nodes_of(cluster)}
        except HostError as error:
            rows.append(HostRow(host=cluster.name, state="unreached", detail=error.message))
    elif address := named_address():
        remotes[address.name] = remote_at(address)

    async def add(remote: Remote) -> None:
        rows.append(await _row(remote))

    async with anyio.create_task_group() as group:
        for remote in remotes.values():
            group.start_soon(add, remote)
    return sorted(rows, key=lambda row: row.host)


async def _row(remote: Remote) -> HostRow:
    known, row = KnownHost(remote.name), HostRow(host=remote.name, state="unreached", detail="It did not answer.")
    held: Hold | Held | None = None
    try:
        held = known.held()
        with anyio.move_on_after(_PATIENCE_S):
            facts, guest = await meet(remote), await ask(CheckGuest(), home=remote)
            held = held or facts.held
            isolations = ("nested", "vm") * bool(guest.monitor) + ("gvisor", "container") * bool(facts.tools)
            stated = facts.model_dump(include=set(HostRow.model_fields))
            row = HostRow(host=remote.name, state="ready", isolations=isolations, **stated)
    except KeyChangedError as error:
        row = HostRow(host=remote.name, state="key changed", detail=error.message)
    except StockadeError as error:
        row = row.model_copy(update={"detail": error.message})
    row = row.model_copy(update={"key": known.key()})
    return row.model_copy(
        update={"state": "out of use", "detail": f"Since {held.since}: {held.reason}."} if held else {}
    )
