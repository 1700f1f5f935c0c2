"""The stated size of root's side stays roughly true, so that growth is somebody's decision."""

import re
from pathlib import Path

import pytest

from tests.docs.root_size import sizes


def test_roots_side_is_about_as_large_as_the_manual_says():
    page = (Path(__file__).parents[2] / "docs/figures.md").read_text()
    stated = int(re.search(r"^\| In all \| ([\d,]+) \|$", page, re.MULTILINE)[1].replace(",", ""))
    assert sizes()["In all"] == pytest.approx(stated, rel=0.15), "Copy in `python -m tests.docs.root_size`."
