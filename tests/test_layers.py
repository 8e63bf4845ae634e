"""Includes and imports point one way."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

RUNTIME = ("api", "generate", "archive", "engine", "exec", "plan", "weights", "torchscript", "program", "support")

# Each folder may include from itself and from those after it.
LAYERS = [
    "torch_ext",
    *(f"runtime/{folder}" for folder in RUNTIME),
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


PACKAGE = ROOT / "torch_ext/stillrun"

# Each may import from itself and from those after it.
PACKAGES = [
    *("_cli", "_serve", "_bench", "_backend", "_generate", "_accelerate", "_compile", "_capture", "_fx", "_weights"),
    *("_verify", "_model", "_trees", "_compat", "_libraries", "_support", "_C"),
]


def imports():
    """The modules of the package that each of its modules imports, anywhere in its text."""
    paths = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.glob("*/**/*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    found = {}
    for name, path in paths.items():
        statements = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        named = [f"{node.module}.{alias.name}".partition(".") for node in statements for alias in node.names]
        own = [rest for package, _, rest in named if package == "stillrun"]
        found[name] = {one if one in paths or "." not in one else one.rpartition(".")[0] for one in own}
    return found


def test_no_module_imports_from_a_package_above():
    def depth(module):
        return PACKAGES.index(module.partition(".")[0])

    found = imports()
    assert "_weights.weight_set" in found["_backend.frozen"]
    assert [(name, other) for name, others in found.items() for other in others if depth(other) < depth(name)] == []


def test_no_modules_import_in_a_circle():
    TopologicalSorter(imports()).prepare()


@pytest.mark.parametrize("folder", ["ops", "runtime", "torch_ext/stillrun"])
def test_each_source_has_a_folder(folder):
    loose = {path.name for suffix in ("cpp", "h", "py") for path in (ROOT / folder).glob(f"*.{suffix}")}
    assert loose <= {"__init__.py", "__main__.py"}
