"""The list of operators follows the registry, and the registry's tiers are what plans do."""

import runpy
from pathlib import Path

import pytest

import stillrun
from eager import define, kernels, plan_of

ROOT = Path(__file__).parents[2]


def test_the_page_is_current(capsys):
    runpy.run_path(str(ROOT / ".ci" / "list_operators.py"), run_name="__main__")
    assert (ROOT / "docs" / "operators.md").read_text() == capsys.readouterr().out, (
        "run: python .ci/list_operators.py > docs/operators.md"
    )


@pytest.mark.parametrize(
    ("name", "arguments", "tier"),
    [
        ("transpose", "0, 1", "planning"),
        ("flatten", "", "planning"),
        ("tanh", "", "kernel"),
        ("sum", "1", "kernel"),
        ("tan", "", "aten"),
        ("cumsum", "1", "aten"),
        ("cumprod", "1", "aten"),
        ("nonzero", "", "fallback"),
    ],
)
def test_an_operator_runs_in_its_tier(name, arguments, tier):
    report = plan_of(define(f"def forward(x: Tensor):\n    return x.{name}({arguments})"), [(3, 5)], [(2, 8)])
    ran = [kernel if kernel in ("aten", "fallback") else "kernel" for kernel in kernels(report)]
    assert (ran or ["planning"]) == [tier]
    assert stillrun._C.operators().get(f"aten::{name}", "fallback") == tier
