"""The logins that Docker keeps in a credential helper, where skopeo would not find them.

skopeo ignores `credsStore`, and asks a helper for `docker.io`, whose login Docker files under an address.
"""

import base64
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import urlsplit

import anyio

from stockade.errors import InputError

HELPER_FIX = "Check that the credential helper named in Docker's config.json is on PATH, and works."
_HELPER_S = 120  # it may ask for a passphrase


@contextlib.asynccontextmanager
async def login_options(host: str) -> AsyncIterator[list[str]]:
    """skopeo's options for this registry. The secret stays in memory, since its owner keeps it off the disk."""
    if not (found := find_helper(host)) or not (login := await _ask(*found)):
        yield []
        return
    in_memory = sys.platform == "linux"  # elsewhere it is in a file of the user's own while the pull lasts
    with open(os.memfd_create("login"), "w") if in_memory else tempfile.NamedTemporaryFile("w") as file:
        json.dump({"auths": {host: login}}, file)
        file.flush()
        yield ["--authfile=" + (f"/proc/{os.getpid()}/fd/{file.fileno()}" if in_memory else file.name)]


def find_helper(host: str) -> tuple[str, str] | None:
    """The helper's name, and what Docker calls the registry when it asks that helper."""
    path = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        settings = json.loads(path.read_bytes())
        for server, helper in settings.get("credHelpers", {}).items():
            if _host_of(server) == host:
                return None if server == host else (str(helper), server)
        for server, entry in settings["auths"].items():
            if _host_of(server) == host and not entry.get("auth") and settings["credsStore"]:
                return str(settings["credsStore"]), server
    return None


def _host_of(server: str) -> str:
    address = urlsplit(server if "://" in server else f"//{server}")
    if address.netloc == "index.docker.io" and address.path in ("", "/", "/v1", "/v1/"):
        return "docker.io"
    return address.netloc


async def _ask(helper: str, server: str) -> dict[str, str] | None:
    program = f"docker-credential-{helper}"
    try:
        with anyio.fail_after(_HELPER_S):
            done = await anyio.run_process([program, "get"], input=server.encode(), check=False)
        if done.returncode == 0:
            answer = json.loads(done.stdout)
            user, secret = answer["Username"], answer["Secret"]
            if user == "<token>":
                return {"auth": base64.b64encode(b"<token>:").decode(), "identitytoken": secret}
            return {"auth": base64.b64encode(f"{user}:{secret}".encode()).decode()}
        if b"credentials not found" in done.stdout:
            return None
        reason = f"it said {(done.stdout + done.stderr).decode(errors='replace').strip()!r:.200}"
    except OSError as error:
        reason = error.strerror or f"it did not answer in {_HELPER_S} s"
    except (ValueError, LookupError, TypeError):
        reason = "its answer was not a login"
    raise InputError(f"{program} gave no login for {server}: {reason}.", HELPER_FIX)
