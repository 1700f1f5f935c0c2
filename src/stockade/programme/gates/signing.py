"""Adds a reviewer's signature to a bundle."""

from pathlib import Path

from stockade.errors import InputError
from stockade.evidence.signatures import sign, signer_of
from stockade.evidence.timestamps import request_timestamp
from stockade.programme.gates.archive import TIMESTAMP_SUFFIX, DamagedBundleError, open_archive, rewrite, signature_name
from stockade.programme.gates.verifying import Checked


def add_signature(path: Path, checked: Checked, identity: Path, authority: str | None = None) -> None:
    """Signs the very manifest that was verified. It replaces an earlier signature by the same key."""
    assert checked.manifest
    signature = sign(checked.manifest_bytes, identity)
    if not (key := signer_of(checked.manifest_bytes, signature)):
        raise InputError(f"{identity}: the signature that it made does not verify.", "Sign with another key.")
    name, stamp = signature_name(key), request_timestamp(signature, authority) if authority else None
    try:
        with open_archive(path) as archive:
            if archive.manifest_bytes != checked.manifest_bytes:
                raise DamagedBundleError("it has another manifest")
            rewrite(archive, checked.manifest.files, {name: signature, name + TIMESTAMP_SUFFIX: stamp})
    except DamagedBundleError as error:
        raise InputError(f"{path} changed while it was being signed: {error}.", "Review it again.") from None
