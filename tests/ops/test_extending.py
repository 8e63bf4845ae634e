"""The walk-through quotes the project's own code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_example_stands_in_the_source():
    files = [
        file
        for folder in ("ops", "runtime", "tests")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".h", ".cpp")
    ]
    source = "".join(file.read_text() for file in files)
    examples = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    assert examples
    assert [example for example in examples if example not in source] == []
