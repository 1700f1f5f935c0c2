"""docs/reference.md is what the code says today."""

from tests.docs import reference


def test_the_reference_is_current():
    assert (reference.ROOT / "docs/reference.md").read_text() == reference.page(), f"Run `{reference.COMMAND}`."


def test_every_key_is_described():
    rows = [row for rows in reference.key_rows().values() for row in rows]
    bare = [key for key, _, meaning in rows if not meaning or meaning.startswith(" ")]
    assert len(rows) > 100 and bare == [], "Give each a `Field(description=...)`."
