"""Rules for the source as a whole, which no linter knows."""

import re
from collections import Counter
from pathlib import Path

import slabio


def test_a_class_name_has_one_meaning():
    texts = (path.read_text() for path in Path(slabio.__file__).parent.rglob("*.py"))
    names = Counter(name for text in texts for name in re.findall(r"^class (\w+)", text, re.M))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
