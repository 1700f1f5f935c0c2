"""The greeting that opens a connection, and the rule for which versions talk.

Each end names the newest and the oldest protocol that it speaks, and they talk if those ranges meet. A new operation or
a new key needs no new number: an older warden refuses it by name. Removing one, or changing its meaning, does.
"""

from pydantic import Field

import stockade
from stockade.engine.framing import Kind, encode
from stockade.errors import HostError
from stockade.wire.message import Reply

PROTOCOL = 1
OLDEST_PROTOCOL = 1
SHORTEST_LEASE_S, LONGEST_LEASE_S = 2, 3600
BEATS = 10  # in the time of one lease
BEAT = encode(Kind.NOTE, 0)  # stream 0 is no request's, so it is heard and passed over


class Hello(Reply):
    """Release 0.1.0 sent none, so the defaults stand for it.

    A client on another machine states `lease_s`, and the warden repeats it. Each then sends beats, and hangs up once it
    has heard nothing for that long.
    """

    protocol: int = Field(0, ge=0, lt=2**31)
    oldest: int = Field(0, ge=0, lt=2**31)
    release: str = Field("0.1.0", max_length=100)
    lease_s: float | None = Field(None, ge=SHORTEST_LEASE_S, le=LONGEST_LEASE_S)

    @classmethod
    def ours(cls, lease_s: float | None = None) -> "Hello":
        return cls(protocol=PROTOCOL, oldest=OLDEST_PROTOCOL, release=stockade.__version__, lease_s=lease_s)


def mismatch(client: Hello, warden: Hello) -> HostError | None:
    said = (
        f"The warden is Stockade {warden.release} (protocol {warden.protocol}), and cannot talk to this client, "
        f"which is {client.release} (protocol {client.protocol})."
    )
    if client.protocol < warden.oldest:
        return HostError(said, "Upgrade Stockade where this command runs.")
    if warden.protocol < client.oldest or warden.lease_s != client.lease_s:
        return HostError(said, UPGRADE_WARDEN)
    return None


UPGRADE_WARDEN = "Upgrade Stockade on the warden's host, let its runs end, and restart it."
