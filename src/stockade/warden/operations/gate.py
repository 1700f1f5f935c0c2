"""Stamps a gate's record for a user who cannot read the host's key."""

from stockade.evidence.seal import Stamp
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.gates import StampDigest, Stamped


@StampDigest.handler
async def stamp(warden: Warden, call: Call, asked: StampDigest) -> Stamped:
    """The user chooses the digest alone. The uid is the principal's, and the time from this process."""
    return Stamped(stamp=Stamp.issue(warden.home, asked.digest, call.caller.uid))
