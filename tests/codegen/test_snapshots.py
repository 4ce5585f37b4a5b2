import difflib
from itertools import islice

import pytest
from snapshots import TARGETS, path_of, snapshot


@pytest.mark.parametrize("dialect", TARGETS)
def test_the_generated_source_is_as_pinned(dialect):
    pinned, now = path_of(dialect).read_text().splitlines(), snapshot(dialect).splitlines()
    diff = "\n".join(islice(difflib.unified_diff(pinned, now, "pinned", "now", lineterm=""), 80))
    assert not diff, f"if this is meant, run `python tests/snapshots.py`:\n{diff}"
