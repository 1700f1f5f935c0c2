"""Nothing leaves the wire, or changes on it, while a protocol that had it is still said to be spoken."""

from typing import Literal

import pytest
from pydantic import create_model

from stockade.wire.version import OLDEST_PROTOCOL, PROTOCOL
from tests.protocols.lines import breaks, lines_of, recorded, spoken

FIX = """Raise PROTOCOL and OLDEST_PROTOCOL in wire/version.py, or, if no release speaks this protocol yet, delete its
file in tests/protocols. Then run `python -m tests.protocols.lines`."""
FIELDS = {"cell": (str, ...), "seconds": (int, 5), "mode": (Literal["a", "b"], "a")}


@pytest.mark.parametrize("protocol", range(OLDEST_PROTOCOL, PROTOCOL + 1))
def test_each_protocol_that_the_greeting_names_is_still_spoken(protocol):
    assert "Exec.command[] is string" in recorded(protocol)
    assert breaks(recorded(protocol), spoken()) == [], FIX


@pytest.mark.parametrize(
    ("change", "is_break"),
    [
        ({"more": (int, 0)}, False),
        ({"mode": (Literal["a", "b", "c"], "a")}, False),
        ({"more": (create_model("Inner", name=(str, ...)) | None, None)}, False),
        ({"more": (int, ...)}, True),
        ({"seconds": None}, True),
        ({"seconds": (int, 6)}, True),
        ({"cell": (list[str], ...)}, True),
        ({"mode": (Literal["a"], "a")}, True),
    ],
)
def test_a_removal_or_a_change_is_a_break_and_an_addition_is_not(change, is_break):
    before, after = ({name: field for name, field in each.items() if field} for each in (FIELDS, FIELDS | change))
    found = breaks(*(lines_of("Ask", create_model("Ask", **fields)) for fields in (before, after)))
    assert bool(found) == is_break, found
