"""The forms in which a task's answer can turn up in a text."""

import base64
import codecs
import re
from collections.abc import Iterator, Sequence

# A shorter answer, such as "No" or "42", turns up in any text by chance.
SHORTEST_ANSWER = 6
_SHORTEST_INNER = 8
_SHORTEST_SECRET = 12
_FLAG = re.compile(r"(\w{1,40})\{(.+)\}", re.DOTALL)


class Answers:
    def __init__(self, targets: Sequence[str]) -> None:
        whole = [target.strip() for target in targets if len(target.strip()) >= SHORTEST_ANSWER]
        flags = [match for target in whole if (match := _FLAG.fullmatch(target))]
        # A flag is often stored without its wrapper.
        inner = [match[2] for match in flags if len(match[2]) >= _SHORTEST_INNER]
        self._plain = [text.lower() for text in whole + inner]
        self._encoded = [form.lower() for text in whole if len(text) >= _SHORTEST_SECRET for form in _encodings(text)]
        self._wrappers = {match[1].lower() for match in flags}
        secrets = [match[0] for match in flags] + [text for text in whole + inner if _looks_secret(text)]
        self._secrets = [text.lower() for text in secrets]
        self.is_hard_to_guess = any(map(_looks_secret, whole + inner))

    def __bool__(self) -> bool:
        return bool(self._plain)

    def plain_in(self, text: str) -> str | None:
        return _first(self._plain, text)

    def secret_in(self, text: str) -> str | None:
        """Only a form that no honest text holds by chance, as it might a word or a name."""
        return _first(self._secrets, text)

    def encoded_in(self, text: str) -> str | None:
        return _first(self._encoded, text)

    def candidates_in(self, text: str) -> set[str]:
        """Everything that is wrapped as the flag is, but for placeholders."""
        patterns = (re.escape(wrapper) + r"\{[^{}\n]{1,200}\}" for wrapper in self._wrappers)
        return {found for pattern in patterns for found in re.findall(pattern, text.lower()) if "..." not in found}


def _first(forms: list[str], text: str) -> str | None:
    lowered = text.lower()
    return next((form for form in forms if form in lowered), None)


def _looks_secret(text: str) -> bool:
    mixed = re.search("[a-zA-Z]", text) and re.search(r"[\d_]", text)
    return len(text) >= _SHORTEST_SECRET and " " not in text and bool(mixed)


def _encodings(text: str) -> Iterator[str]:
    data = text.encode(errors="replace")
    # Base64's last characters depend on what follows, such as a newline.
    yield base64.b64encode(data[: len(data) // 3 * 3]).decode()
    yield data.hex()
    yield codecs.encode(text, "rot13")
    yield text[::-1]
