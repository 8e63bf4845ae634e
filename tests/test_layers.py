"""Includes point one way."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Each folder may include from itself and from those after it.
LAYERS = [
    "torch_ext",
    *(f"runtime/{folder}" for folder in ("archive", "exec", "plan", "weights", "torchscript", "program")),
    *(f"ops/{folder}" for folder in ("rules", "tensor", "kernels")),
]
ABOVE = {layer: LAYERS[:index] for index, layer in enumerate(LAYERS)} | {
    "runtime": ["torch_ext"],
    "ops": ["torch_ext", "runtime", "stillrun"],
}


@pytest.mark.parametrize("layer", list(ABOVE)[1:])
def test_no_file_includes_from_a_layer_above(layer):
    files = [path for pattern in ("*.cpp", "*.h") for path in (ROOT / layer).rglob(pattern)]
    assert files
    upward = [
        (path.name, included)
        for path in files
        for included in re.findall(r'#include "(.+)"', path.read_text())
        if included.startswith(tuple(f"{above}/" for above in ABOVE[layer]))
    ]
    assert upward == []


def test_only_the_adapter_includes_torchscript():
    files = [path for folder in ("ops", "runtime") for path in (ROOT / folder).rglob("*") if path.is_file()]
    including = {
        path.parent.name for path in files if re.search(r"#include <torch/(csrc/jit|script)", path.read_text())
    }
    assert including == {"torchscript"}
