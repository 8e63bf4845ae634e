"""The stress cases match eager, with each option and on each instruction set."""

import os
import subprocess
import sys

import pytest
import torch

from eager import check
from semantics import CASES

X86_LEVELS = ["DEFAULT", "AVX2", "AVX512"]
CURRENT = torch.backends.cpu.get_cpu_capability()
LOWER_LEVELS = X86_LEVELS[: X86_LEVELS.index(CURRENT)] if CURRENT in X86_LEVELS else []

# The cases that hold a call which eager rejects.
RAISING = {
    "addmm_rejects_large_addend",
    "embedding_bag_edges",
    "embedding_index_out_of_range",
    "error_then_good_call",
    "fork_and_wait",
    "integer_division_by_zero",
    "intermediate_layout_follows_input",
}


@pytest.mark.parametrize("options", [{}, {"linear": "blas", "debug": True}], ids=["auto", "blas-debug"])
@pytest.mark.parametrize("name", CASES)
def test_case_matches_eager(name, options):
    module, calls = CASES[name]()
    check(module, calls, may_raise=name in RAISING, floor=1.0, **options)


@pytest.mark.parametrize("level", LOWER_LEVELS)
def test_cases_match_eager_on_a_lower_instruction_set(level, pytestconfig):
    """The level is chosen at load, so it takes a process of its own."""
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::test_case_matches_eager"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"ATEN_CPU_CAPABILITY": level.lower()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
