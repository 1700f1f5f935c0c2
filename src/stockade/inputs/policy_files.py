"""Reads the secrets, authorities and recordings that a policy names, with the caller's own rights."""

import io
import os
import re
import ssl
from pathlib import Path

from stockade.client.jobs import Asker
from stockade.errors import InputError
from stockade.inputs.har import read_har
from stockade.inputs.package_sources import host_package_sources
from stockade.spec.files import read_text
from stockade.spec.policy.egress import Egress, Secret
from stockade.spec.policy.policy_files import MAX_POLICY_FILES_BYTES, PolicyFiles

_handed: list[bytes] = []


async def take_from(asker: Asker) -> None:
    """A job takes its client's, and from then on reads no file or variable that a policy names."""
    with io.BytesIO() as file:
        await asker.receive_file(file, MAX_POLICY_FILES_BYTES)
        _handed.append(file.getvalue())


def gather(egress: Egress) -> bytes:
    """The body of the request that opens a run."""
    if _handed:
        return _handed[-1]
    secrets = {entry.to: _secret(entry.secret, entry.to) for entry in egress.allow if entry.secret}
    authorities = {entry.to: _authority(entry.ca_file) for entry in egress.allow if entry.ca_file}
    recordings = read_har(Path(egress.sink.har)) if egress.sink and egress.sink.har else ()
    sources = host_package_sources() if egress.package_sources else None
    if not (secrets or authorities or recordings or sources):
        return b""
    files = PolicyFiles(secrets=secrets, authorities=authorities, recordings=recordings, package_sources=sources)
    body = files.model_dump_json().encode()
    if len(body) > MAX_POLICY_FILES_BYTES:
        raise InputError("The policy's recordings, secrets and authorities exceed 96 MiB.", "Record fewer responses.")
    return body


def _secret(secret: Secret, destination: str) -> str:
    source = secret.file or f"${secret.env}"
    value = (_text(secret.file) if secret.file else os.environ.get(secret.env or "", "")).strip()
    if not value:
        raise InputError(f"{source}: the secret for {destination} is not set.", "Set it where you start the run.")
    if not re.fullmatch(r"[ -~]{8,8192}", value):
        raise InputError(
            f"{source}: the secret for {destination} is not one line of 8 to 8192 printable ASCII characters.",
            "Give the value alone, as it goes into the header.",
        )
    return value


def _authority(path: str) -> str:
    # Only the certificates go on: the file may hold a private key too.
    pem = "\n".join(re.findall(r"-----BEGIN CERTIFICATE-----[\s0-9A-Za-z+/=]+-----END CERTIFICATE-----", _text(path)))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError, TypeError):
        raise InputError(
            f"{path}: holds no readable certificate.", "Give the authority's certificate as PEM."
        ) from None
    return pem


def _text(name: str) -> str:
    return read_text(Path(name).expanduser().absolute())
