"""Compose's `${NAME}` interpolation. The caller's environment holds API keys, so it enters only by an allow-list."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from stockade.errors import InputError
from stockade.spec.document import MAX_DOCUMENT_CHARACTERS

METADATA_PREFIX = "SAMPLE_METADATA_"
PER_SAMPLE = "\0per sample\0"  # stands for sample metadata before there is a sample
MAX_NESTING = 16

_TOKEN = re.compile(
    r"\$(?:(?P<escape>\$)|(?P<bare>[A-Za-z_]\w*)|\{(?P<name>[A-Za-z_]\w*)(?P<operator>\}|:?[-?+])|(?P<broken>\{))|\}",
    re.ASCII,
)
_NONE: Mapping[str, str | None] = {}
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)


class Variables:
    def __init__(self, metadata: Mapping[str, Any] | None, allowed: Collection[str], notices: list[str]) -> None:
        self._metadata = metadata and {
            METADATA_PREFIX + str(key).replace(" ", "_").upper(): value for key, value in metadata.items()
        }
        self._allowed = allowed
        self._notices = notices
        self._characters = 0
        self.defaults: Mapping[str, str | None] = {}  # the `.env` beside the compose file, where Inspect keeps API keys

    def awaits(self, name: str) -> bool:
        return self._metadata is None and name.startswith(METADATA_PREFIX)

    def get(self, name: str, local: Mapping[str, str | None] = _NONE) -> str | None:
        """`local` holds the earlier lines of an `env_file`, which count where the caller passes no such variable."""
        if self.awaits(name):
            return PER_SAMPLE
        if self._metadata and name in self._metadata:
            return self._counted(str(self._metadata[name]))
        value = os.environ.get(name, self.defaults.get(name))
        if value is not None and name not in self._allowed:
            if local.get(name) is None or self._is_callers_secret(name, local[name]):
                self._withhold(name)
                return None
            value = None
        value = local.get(name) if value is None else value
        return value and self._counted(value)

    def screen(self, values: Mapping[str, str]) -> dict[str, str]:
        """An `env_file` without the caller's own credentials, which Inspect also loads from such files."""
        kept = {}
        for name, value in values.items():
            self._counted(name + value)
            if self._is_callers_secret(name, value) and name not in self._allowed:
                self._withhold(name)
            else:
                kept[name] = value
        return kept

    def _is_callers_secret(self, name: str, value: str | None) -> bool:
        return bool(value and _SECRET_NAME.search(name) and os.environ.get(name) == value)

    def interpolate(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.interpolate(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.interpolate(item) for item in value]
        return self.expand(value) if isinstance(value, str) else value

    def expand(self, value: str, local: Mapping[str, str | None] = _NONE) -> str:
        self._counted(value)
        text = self._expand(value, local, 0, 0, wanted=True)[0] if "$" in value else value
        if "\0" in text.replace(PER_SAMPLE, ""):
            raise InputError(f"{value!r:.80} holds a NUL character, which no name or command can.", "Remove it.")
        return text

    def _counted(self, text: str) -> str:
        """A short file can name a long variable, or another file, any number of times."""
        self._characters += len(text)
        if self._characters > MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"with its variables and other files, it is more than {MAX_DOCUMENT_CHARACTERS:,} characters.",
                "Put long values in files, and mount those.",
            )
        return text

    def _withhold(self, name: str) -> None:
        self._notices.append(
            f"Your `{name}` is withheld from the task; pass it with `compose.environment` in the policy."
        )

    def _expand(
        self, text: str, local: Mapping[str, str | None], at: int, depth: int, *, wanted: bool
    ) -> tuple[str, int]:
        """Expand up to the brace that closes this depth. A branch that is not `wanted` is only skipped over."""
        parts = []
        while token := _TOKEN.search(text, at):
            parts.append(text[at : token.start()])
            at = token.end()
            name, operator = token["name"] or token["bare"], token["operator"] or "}"
            if token["broken"] or depth > MAX_NESTING:
                break
            if token[0] == "}" and depth:
                return "".join(parts), at
            if not name:
                parts.append(token[0][0])
                continue
            value = self.get(name, local) if wanted else ""
            if operator == "}":
                if value is None:
                    self._notices.append(f"`${{{name}}}` has no value, so it is empty.")
                parts.append(value or "")
                continue
            present = bool(value) if operator.startswith(":") else value is not None
            taken = present == operator.endswith("+")
            branch, at = self._expand(text, local, at, depth + 1, wanted=wanted and taken)
            if wanted and taken and operator.endswith("?"):
                raise InputError(
                    f"`${{{name}}}` is required and has no value: {branch or 'no reason given'}.",
                    f"Set it, and list `{name}` under `compose.environment` in the policy.",
                )
            parts.append(branch if taken and value != PER_SAMPLE else value or "")
        if token or depth:
            raise InputError(
                f"{text!r:.80} has a `${{` that is not valid.", "Write `${NAME}`, or `$$` for a dollar sign."
            )
        return "".join(parts) + text[at:], len(text)


def awaits_sample(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(awaits_sample, value.values()))
    if isinstance(value, list):
        return any(map(awaits_sample, value))
    return isinstance(value, str) and PER_SAMPLE in value


def readable(message: str) -> str:
    """Without the placeholder, which a refusal may have quoted."""
    for form in (PER_SAMPLE, repr(PER_SAMPLE)[1:-1]):
        message = message.replace(form, f"${{{METADATA_PREFIX}...}}")
    return message
