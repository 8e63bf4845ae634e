"""The stress cases match eager by way of torch.export too."""

import copy
import re

import pytest
import torch

import stillrun
from eager import Raised, assert_same, outcome, replicate
from semantics import CASES

# Export fails on a size from `item` and on an argument that changes rank.
# It silently drops a counter that is kept in a Python attribute.
UNEXPORTABLE = ["item_decides_size", "inplace_changes_shape", "attribute_keeps_intermediate"]


@pytest.mark.parametrize("name", UNEXPORTABLE)
def test_a_case_that_does_not_export_is_refused(name):
    module, calls = CASES[name]()
    with pytest.raises(RuntimeError, match="cannot capture"):
        stillrun.compile(module, calls[0])


def exported(module, args):
    return stillrun.compile(torch.export.export(copy.deepcopy(module), replicate(args)))


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNEXPORTABLE])
def test_case_matches_eager(name):
    """A call that the guards refuse gets an export of its own, if eager takes it."""
    module, calls = CASES[name]()
    good = next(call for call in calls if not isinstance(outcome(copy.deepcopy(module), replicate(call), 0), Raised))
    fast = exported(module, good)
    for seed, call in enumerate(calls):
        ours, theirs, before = replicate(call), replicate(call), copy.deepcopy(module)
        got, want = outcome(fast, ours, seed), outcome(module, theirs, seed)
        if isinstance(got, Raised) and re.search("stillrun: (input|argument) ", got.message):
            if isinstance(want, Raised):  # The guard comes before eager's error would.
                assert_same(ours, theirs, f"calls[{seed}]", floor=1.0)
                continue
            fast = exported(before, call)
            got = outcome(fast, ours, seed)
        assert_same((got, ours), (want, theirs), f"calls[{seed}]", floor=1.0)
