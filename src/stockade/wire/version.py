"""The greeting that opens a connection, and the rule for which versions talk.

Each end names the newest and the oldest protocol that it speaks, and they talk if those ranges meet. A new operation or
a new key needs no new number: an older warden refuses it by name. Removing one, or changing its meaning, does.
"""

import stockade
from stockade.errors import HostError
from stockade.wire.message import Reply

PROTOCOL = 1
OLDEST_PROTOCOL = 1


class Hello(Reply):
    """Release 0.1.0 sent none, so the defaults stand for it."""

    protocol: int = 0
    oldest: int = 0
    release: str = "0.1.0"

    @classmethod
    def ours(cls) -> "Hello":
        return cls(protocol=PROTOCOL, oldest=OLDEST_PROTOCOL, release=stockade.__version__)


def mismatch(client: Hello, warden: Hello) -> HostError | None:
    said = (
        f"The warden is Stockade {warden.release} (protocol {warden.protocol}), and cannot talk to this client, "
        f"which is {client.release} (protocol {client.protocol})."
    )
    if client.protocol < warden.oldest:
        return HostError(said, "Upgrade Stockade where this command runs.")
    if warden.protocol < client.oldest:
        return HostError(said, UPGRADE_WARDEN)
    return None


UPGRADE_WARDEN = "Upgrade Stockade on the warden's host, let its runs end, and restart it."
