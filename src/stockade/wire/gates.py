"""Stamps a gate's record for a user who cannot read the host's key."""

from stockade.evidence.seal import Stamp
from stockade.wire.message import Reply, Request
from stockade.wire.runs import Digest


class Stamped(Reply):
    stamp: Stamp


class StampDigest(Request[Stamped]):
    digest: Digest
