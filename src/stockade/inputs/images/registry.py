"""Talks to a registry through skopeo, as the user, with the credentials of `docker login` or `skopeo login`."""

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from stockade.errors import InputError
from stockade.inputs.images.logins import HELPER_FIX
from stockade.inputs.images.tools import run_tool, tools_bin
from stockade.spec.cell.image import repository
from stockade.spec.cell.manifests import Configuration, Manifest, digest_of_bytes, read_document
from stockade.spec.host_note import cell_architecture

_SIGNATURE_POLICIES = ("~/.config/containers/policy.json", "/etc/containers/policy.json")


@dataclass(frozen=True)
class Offer:
    """What a registry holds under a name."""

    top: bytes  # the index or manifest that the name leads to
    manifest: str  # the digest of the one for this host
    layers: list[tuple[str, str]] | None  # each diff id and blob digest; Docker's oldest format states none


def host_of(name: str) -> str:
    return name.partition("/")[0] if re.match(r"localhost/|[^/]*[.:][^/]*/", name) else "docker.io"


class Registry:
    def __init__(self, name: str, folder: Path, login: Sequence[str]) -> None:
        self._name, self._host, self.layout = name, host_of(name), folder / "layout"
        # As Docker does for a registry on this host.
        self._is_local = bool(re.fullmatch(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", self._host))
        self._options = ["--retry-times=2", *login]

    async def offer(self) -> Offer:
        top = await self._inspect(self._name)
        manifest, digest = read_document(Manifest, top, f"The manifest of {self._name}"), digest_of_bytes(top)
        if manifest.manifests is not None:
            digest = manifest.choose(cell_architecture(), self._name)
            manifest = read_document(Manifest, await self._inspect(self._at(digest)), f"The manifest of {self._name}")
        if manifest.config is None:
            return Offer(top, digest, None)
        raw = await self._inspect(self._at(digest), "--config")
        configuration = read_document(Configuration, raw, f"The configuration of {self._name}")
        diff_ids, blobs = configuration.diff_ids(cell_architecture(), self._name), manifest.layers or ()
        return Offer(top, digest, [(diff_id, blob.digest) for diff_id, blob in zip(diff_ids, blobs, strict=False)])

    async def download(self, offer: Offer, wanted: Collection[str]) -> None:
        """Fill `layout` with the image's documents, unchanged, and with the layers whose diff ids are `wanted`."""
        (blobs := self.layout / "blobs/sha256").mkdir(parents=True)
        argv = ["skopeo", "copy", "--quiet", "--remove-signatures", *self._options]
        argv += ["--src-tls-verify=false"] if self._is_local else []
        if not any(os.path.exists(os.path.expanduser(path)) for path in _SIGNATURE_POLICIES):
            argv.append("--insecure-policy")  # as Docker does, and as the file that distributions ship says
        if offer.layers is None:
            await run_tool([*argv, f"docker://{self._name}", "oci:."], self._failure, cwd=self.layout)
            return
        for diff_id, blob in offer.layers:
            if diff_id not in wanted:
                (blobs / blob[7:]).touch()  # skopeo fetches no blob that its destination has
        argv += ["--preserve-digests", f"docker://{self._at(offer.manifest)}", "oci:."]
        await run_tool(argv, self._failure, cwd=self.layout)
        # The warden follows the digests from the top, which is the one that a task pins.
        (blobs / (top := digest_of_bytes(offer.top))[7:]).write_bytes(offer.top)
        (self.layout / "index.json").write_text(json.dumps({"manifests": [{"digest": top}]}))

    def _at(self, digest: str) -> str:
        return f"{repository(self._name)}@{digest}"

    async def _inspect(self, name: str, *options: str) -> bytes:
        argv = ["skopeo", "inspect", "--raw", *options, *self._options]
        argv += ["--tls-verify=false"] if self._is_local else []
        return await run_tool([*argv, f"docker://{name}"], self._failure)

    def _failure(self, complaint: str) -> Exception:
        reason, name, host = _skopeo_reason(complaint), self._name, self._host
        log_in = f"log in with `docker login` or `{Path(tools_bin() or '', 'skopeo')} login {host}`"
        if re.search(r"(?i)too ?many ?requests", reason):
            fix = f"The registry limits how often you may pull. Wait, or {log_in}."
        elif "docker-credential-" in reason or "error getting credentials" in reason:
            fix = HELPER_FIX
        elif re.search(r"unauthorized|authentication required|denied|invalid username", reason):
            fix = f"Check the name, and {log_in}."
        elif re.search(r"x509|HTTP response to HTTPS", reason):
            fix = f"Put the registry's authority in /etc/containers/certs.d/{host}/ca.crt."
        else:
            fix = (
                f"Check the name. With no registry, use `stockade image import` or `stockade image alias {name} OTHER`."
            )
        return InputError(f"{name} could not be pulled: {reason}", fix)


def _skopeo_reason(complaint: str) -> str:
    """Its last message, without the time and level that it logs around it."""
    last = complaint.splitlines()[-1] if complaint else "skopeo gave no reason"
    return last.partition(" msg=")[2].strip('"').replace('\\"', '"') or last
