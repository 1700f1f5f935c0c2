"""What the gateways of one run share: its policy, keys, authority, secrets and recordings."""

import fcntl
import hmac
import json
import os
import secrets
import time
from collections.abc import Iterable

from pydantic import ValidationError

from stockade.errors import InputError
from stockade.gateway import tokens
from stockade.gateway.rules import Rule
from stockade.spec.home import Home
from stockade.spec.policy import mirror
from stockade.spec.policy.egress import Allowed, Egress
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.policy_files import PolicyFiles, Recording
from stockade.tools.tree import host_authorities

BUNDLE = "/etc/stockade/authorities.pem"
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
)

# apt finds that a package is unknown in its own copy of the index, so no request would show the miss.
_APT_MISS_HOOK = rf"""#!/bin/bash
# Tells Stockade's mirror which packages apt could not find. See "JSON hooks" in apt's documentation.
while read -r message <&"$APT_HOOK_SOCKET"; do
    case $message in
    *'"org.debian.apt.hooks.hello"'*)
        printf '{{"jsonrpc":"2.0","id":0,"result":{{"version":"0.1"}}}}\n\n' >&"$APT_HOOK_SOCKET" ;;
    *'"org.debian.apt.hooks.install.fail"'*)
        names=${{message#*\"search-terms\":[}}
        IFS='", ' read -ra names <<<"${{names%%]*}}"
        for name in "${{names[@]}}"; do
            [[ $name && $(apt-cache show -- "$name" 2>/dev/null) != *Package:* ]] && (
                exec 3<>/dev/tcp/{mirror.HOST}/80 &&
                    printf 'GET /debian/unknown/%s HTTP/1.0\r\nHost: {mirror.HOST}\r\n\r\n' "$name" >&3 && read -r <&3
            ) 2>/dev/null
        done ;;
    *'"org.debian.apt.hooks.bye"'*) break ;;
    esac
done
exit 0
"""
_APT_MISS_FILES = {
    "/etc/stockade/apt-miss": _APT_MISS_HOOK,
    "/etc/apt/apt.conf.d/99stockade-miss": 'AptCli::Hooks::Install { "exec /bin/bash /etc/stockade/apt-miss"; };\n',
}


class RunState:
    def __init__(self, policy: Policy, home: Home, policy_files: bytes = b"", ceiling: Egress | None = None) -> None:
        """`ceiling` is the host policy's egress, which bounds the package sources that come with the files."""
        self.policy, self.egress = policy, policy.egress
        self.mirror_folder = policy.mirror.folder(home) if policy.mirror else None
        self.canaries: dict[str, tuple[str, str]] = {}  # value -> the cell and the path where it was planted
        self.environment: dict[str, str] = {}
        self.files: dict[str, bytes] = {}
        self.authority: str | None = None
        self._key = secrets.token_bytes(32)
        supplied = _parse_policy_files(policy_files)
        self._secrets, self._authorities = supplied.secrets, supplied.authorities
        _require(self.egress, supplied)
        if self.egress.package_sources and (sources := supplied.package_sources):
            self.egress = self.egress.with_sources(sources.allow, sources.hosts, ceiling)
            self.environment |= sources.environment
            self._trust(host_authorities().read_bytes())  # a private cache may have an authority of its own
        if self.mirror_folder:
            self.environment |= mirror.GUEST_ENVIRONMENT
            self.files |= {path: text.encode() for path, text in (mirror.GUEST_FILES | _APT_MISS_FILES).items()}
        if self.egress.sink or any(entry.mode == "intercept" for entry in self.egress.allow):
            self._make_authority()
        self.recordings = _store(supplied.recordings) if supplied.recordings else None

    def close(self) -> None:
        if self.recordings is not None:
            os.close(self.recordings)
        self.recordings, self._secrets = None, {}

    def package_sources(self) -> dict[str, str | None]:
        """For the evidence: each that was opened, and the address to which it is pinned."""
        opened = [entry for entry in self.egress.allow if entry not in self.policy.egress.allow]
        return {entry.to: self.egress.hosts.get(entry.destination.pattern) for entry in opened}

    def signing_key(self, cell: str) -> str:
        """A gateway gets only its own cell's key, so it can neither accept nor forge another's credential."""
        return hmac.digest(self._key, cell.encode(), "sha256").hex()

    def credentials(self, cell: str) -> dict[str, str]:
        return {
            entry.credential.env: tokens.issue(
                self.signing_key(cell), entry.to, time.time() + entry.credential.lifetime
            )
            for entry in self.egress.allow
            if entry.credential
        }

    def rule(self, entry: Allowed) -> Rule:
        return Rule(
            to=entry.to,
            mode=entry.mode,
            expires=entry.expires.timestamp() if entry.expires else None,
            terms=entry.model_dump(include={"authorised_by", "contact"}, exclude_none=True),
            credential=entry.credential.env if entry.credential else None,
            secret=(entry.secret.header, entry.secret.prefix, self._secrets[entry.to]) if entry.secret else None,
            authority=self._authorities[entry.to] if entry.ca_file else None,
        )

    def _make_authority(self) -> None:
        from stockade.gateway import authority  # most runs need none, and cryptography is slow to load

        key, certificate = authority.create()
        self.authority = key + certificate
        public = host_authorities() if self.egress.doors() else None
        self._trust(certificate.encode() + (public.read_bytes() if public else b""))

    def _trust(self, authorities: bytes) -> None:
        self.files[BUNDLE] = authorities
        self.files["/etc/apt/apt.conf.d/99stockade-authority"] = f'Acquire::https::CaInfo "{BUNDLE}";\n'.encode()
        self.environment |= dict.fromkeys(_BUNDLE_VARIABLES, BUNDLE)


def _parse_policy_files(raw: bytes) -> PolicyFiles:
    try:
        return PolicyFiles.model_validate_json(raw or b"{}")
    except ValidationError:  # whose text would quote the secrets
        raise InputError("The secrets and recordings that came with the request are malformed.") from None


def _require(egress: Egress, supplied: PolicyFiles) -> None:
    absent = [f"secret for {entry.to}" for entry in egress.allow if entry.secret and entry.to not in supplied.secrets]
    absent += [
        f"file {entry.ca_file}" for entry in egress.allow if entry.ca_file and entry.to not in supplied.authorities
    ]
    absent += [f"file {egress.sink.har}"] if egress.sink and egress.sink.har and not supplied.recordings else []
    if absent:
        raise InputError(
            f"The {absent[0]} did not come with the request.", "Use the client that came with this warden."
        )


def _store(recordings: Iterable[Recording]) -> int:
    """One sealed copy in memory serves all of the run's cells. `gateway.sink.Recordings` reads it."""
    descriptor = os.memfd_create("stockade-recordings", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    index: dict[str, list[dict[str, object]]] = {}
    with open(descriptor, "wb", closefd=False) as file:
        for recording in recordings:
            place = {"offset": file.tell(), "length": file.write(recording.body)}
            response = {"status": recording.status, "headers": recording.headers, **place}
            index.setdefault(f"{recording.method} {recording.url}", []).append(response)
        file.write(json.dumps(index).encode() + file.tell().to_bytes(8))
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)
    return descriptor
