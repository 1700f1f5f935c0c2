"""The signed statement of how long a run's record is, the stamp on a gate's record, and the keys that sign them.

A run has a seal from before its first event. It says `sealed: false` until the run ends, so a crash leaves an open
seal, and a missing one can only mean that it was removed.
"""

import contextlib
import hashlib
import json
import os
import platform
import tempfile
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from stockade.errors import HostError, InputError
from stockade.evidence.events import FORMAT
from stockade.spec.files import open_regular, read_bytes
from stockade.spec.home import Home
from stockade.spec.hosts import client_home, kept_homes, named_address
from stockade.spec.versions import check_version, doubt_of_version

MAX_SEAL_BYTES = 16 << 20
_PURPOSE = b"stockade evidence seal\n"
# Any user of the warden may have a stamp. It is signed under other opening words, so it can never pass as a run's seal.
_STAMP_PURPOSE = b"stockade gate stamp\n"


@dataclass(frozen=True)
class Seal:
    run: str
    sealed: bool
    started_ns: int
    events: int
    head: str
    captures: dict[str, str]  # file name -> SHA-256
    failure: str | None  # why the record could not be kept
    key: str
    v: int = FORMAT

    def signed(self, key: Ed25519PrivateKey) -> bytes:
        body = asdict(self)
        return _spelled(body | {"signature": key.sign(_PURPOSE + _spelled(body)).hex()})


@dataclass(frozen=True)
class Stamp:
    """The host's word that this user showed it this digest at this time. It vouches for nothing behind the digest."""

    digest: str
    uid: int
    host: str
    time: str
    key: str
    signature: str = ""

    @classmethod
    def issue(cls, home: Home, digest: str, uid: int) -> "Stamp":
        key, now = signing_key(home), datetime.now(UTC).isoformat(timespec="seconds")
        stamp = cls(digest, uid, platform.node(), now, key.public_key().public_bytes_raw().hex())
        return replace(stamp, signature=key.sign(stamp._signed_bytes()).hex())

    def is_genuine(self) -> bool:
        """Whether its own key signed it. Whose key that is, is for the caller to check."""
        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.key))
            key.verify(bytes.fromhex(self.signature), self._signed_bytes())
        except (InvalidSignature, ValueError):
            return False
        return True

    def _signed_bytes(self) -> bytes:
        return _STAMP_PURPOSE + _spelled(asdict(replace(self, signature="")))


def _spelled(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"


def read_seal(path: Path) -> Seal:
    with open_regular(path) as file:
        return parse_seal(file.read(MAX_SEAL_BYTES), path)


def parse_seal(raw: bytes, source: object) -> Seal:
    """The seal, if it is byte for byte what its own key signed. Else ValueError.

    NewerFormatError comes only once the signature holds, or an edit of `v` would turn tampering into a call to upgrade.
    """
    version = None
    try:
        body = json.loads(raw)
        version = body.get("v")
        signature = bytes.fromhex(body.pop("signature"))
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(body["key"])).verify(signature, _PURPOSE + _spelled(body))
        if raw != _spelled(body | {"signature": signature.hex()}):
            raise InvalidSignature
    except (InvalidSignature, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("its signature does not match" + doubt_of_version(version)) from None
    check_version(body, source, "v")
    try:
        seal = Seal(**body)
    except TypeError:
        raise ValueError("it is not a seal") from None
    shapes = ((seal.run, str), (seal.head, str), (seal.events, int), (seal.started_ns, int), (seal.captures, dict))
    if not all(isinstance(value, shape) for value, shape in shapes):
        raise ValueError("it is not a seal")
    return seal


def first_link(run: str) -> str:
    """What the first record is chained to, so that one run's records cannot stand in for another's."""
    return hashlib.sha256(run.encode(errors="replace")).hexdigest()


def public_key_path(home: Home) -> Path:
    return home.path / "evidence.pub"


def stamping_home() -> Home:
    """Whose key stamps a gate's records. A client of another host uses its own, since that host may fall."""
    return client_home() if named_address() else Home.from_environment()


def pinned_keys() -> dict[str, str]:
    """The name of each other host, by the key that this user trusts for its evidence."""
    paths = {name: public_key_path(home) for name, home in kept_homes().items()}
    return {read_public_key(path): name for name, path in paths.items() if os.path.exists(path)}


def host_key() -> str:
    """That of the stamping home. One with no key has sealed nothing, so it gives a word that matches none."""
    path = public_key_path(stamping_home())
    return read_public_key(path) if os.path.exists(path) else "none"


def read_public_key(path: Path) -> str:
    try:
        key = serialization.load_pem_public_key(read_bytes(path, fix="Give the path of the host's evidence.pub."))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(
            f"{path}: not an Ed25519 public key in PEM form.",
            "Give a copy of evidence.pub from STOCKADE_HOME on the host that made the run.",
        )
    return key.public_bytes_raw().hex()


def spelled_public_key(key: str) -> bytes:
    public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
    return public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def signing_key(home: Home) -> Ed25519PrivateKey:
    """This host's key, made on first use."""
    path, pem = home.path / "evidence.key", serialization.Encoding.PEM
    if not path.exists():
        made = Ed25519PrivateKey.generate()
        private = made.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        # The warden and root's `stockade gate` may both be first, and neither may replace a key that has signed.
        draft = path.with_name(f".draft-{os.urandom(8).hex()}")
        replace_file(draft, private, 0o600)
        try:
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
        finally:
            draft.unlink()
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise HostError(f"{path}: not an Ed25519 private key.", "Restore it, or move it away to have a new one made.")
    public = spelled_public_key(key.public_key().public_bytes_raw().hex())
    published = public_key_path(home)
    if not published.exists() or published.read_bytes() != public:
        replace_file(published, public, 0o644)
    return key


def replace_file(path: Path, content: bytes, mode: int, *, durable: bool = True) -> None:
    """Readers, and whoever comes after a crash, see the old content or the new, whole."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, mode)
            if durable:
                os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
