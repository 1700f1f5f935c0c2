"""Operations on package mirrors. The client fetches the packages; the warden gets their bytes and hashes."""

from stockade.spec.mirror_manifest import Manifest
from stockade.spec.policy.mirror import MirrorName
from stockade.wire.message import Answer, Done, Reply, Request


class OfMirror(Request[Answer]):
    name: MirrorName


class MayStockMirror(OfMirror[Done]):
    """So that a refusal comes before the downloads."""


class StockMirror(OfMirror[Done]):
    """The body is the packages' files, in the manifest's order."""

    manifest: Manifest


class MirrorContents(Reply):
    manifest: Manifest


class ShowMirror(OfMirror[MirrorContents]):
    pass


class MirrorRow(Reply):
    name: str
    stocked: str
    packages: int
    size_bytes: int
    scanners: tuple[str, ...]


class Mirrors(Reply):
    mirrors: list[MirrorRow]
    unreadable: list[str]


class ListMirrors(Request[Mirrors]):
    pass


class Damage(Reply):
    problems: list[str]


class VerifyMirror(OfMirror[Damage]):
    pass


class RemoveMirror(OfMirror[Done]):
    pass
