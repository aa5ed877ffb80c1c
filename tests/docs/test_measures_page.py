"""The pages about measures match the code."""

import re

from ioukit import parts
from tests.support.measures_page import PAGE, render_page


def test_the_generated_page_is_current():
    actual = PAGE.read_text(encoding="utf-8")
    assert actual == render_page(), "run python -m tests.support.measures_page"


def test_every_part_is_documented():
    text = PAGE.with_name("writing-a-measure.md").read_text(encoding="utf-8")
    assert [name for name in parts.__all__ if not re.search(rf"`{name}\b", text)] == []
