"""Keeps the caller's model keys off other hosts, whichever policy, compose file or build context would carry one."""

import os
import re

from stockade.errors import InputError

# Inspect reads NAME_API_KEY for any provider that speaks OpenAI's protocol, so no list of providers would be whole.
_NAMES = re.compile(
    r".*_API_KEY|ANTHROPIC_AUTH_TOKEN|AWS_SECRET_ACCESS_KEY|AWS_BEARER_TOKEN_BEDROCK|CLOUDFLARE_API_TOKEN|HF_TOKEN"
)
_SHORTEST = 16  # anything shorter is a placeholder, and would be found by chance


class KeyScreen:
    """Looks at one request's bytes before they are sent. It finds a key as it is spelt, not one that was encoded."""

    def __init__(self, host: str) -> None:
        self._host = host
        values = {name: os.fsencode(os.environ[name].strip()) for name in os.environ if _NAMES.fullmatch(name)}
        self._keys = {name: value for name, value in values.items() if len(value) >= _SHORTEST}
        self._longest = max(map(len, self._keys.values()), default=0)
        self._tail = b""

    def check(self, piece: bytes) -> None:
        if not self._keys:
            return
        seen = self._tail + piece
        for name, value in self._keys.items():
            if value in seen:
                raise InputError(
                    f"The value of ${name} was about to be sent to {self._host}, and no model key may reach a host.",
                    "Take it out of the policy, the compose file, and any .env file in a mount or a build context. "
                    "If it is no model's key, keep it in a variable with another name.",
                )
        self._tail = seen[-self._longest :]
