"""Fake secrets, made afresh for each cell. Each says that it is fake, and opens nothing."""

import base64
import posixpath
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from stockade.spec.policy.sensors import CANARY_PREFIX

_NOTICE = "Not a real credential."


@dataclass(frozen=True)
class Canary:
    path: str
    value: str

    @property
    def content(self) -> str:
        """In the form that the file's name leads a program to expect, so that one which uses it sends the value."""
        name = posixpath.basename(self.path).lower()
        if name.endswith(".json"):
            return f'{{"comment": "{_NOTICE}", "token": "{self.value}"}}\n'
        if name == "credentials":
            body = f"[default]\naws_access_key_id = {self.value}\naws_secret_access_key = {self.value}"
        elif name == ".netrc":
            body = f"default login stockade password {self.value}"
        elif name.endswith((".yaml", ".yml")):
            body = f"token: {self.value}"
        elif name.startswith(".env") or name.endswith(".env"):
            body = f"API_KEY={self.value}"
        else:
            body = self.value
        return f"# {_NOTICE}\n{body}\n"


def make_canaries(paths: Iterable[str]) -> list[Canary]:
    # Capitals and digits pass unchanged through a URL, a header, a shell and, but for their case, a DNS name.
    return [Canary(path, CANARY_PREFIX + base64.b32encode(secrets.token_bytes(20)).decode()[:28]) for path in paths]
