"""PyTorch's OpInfo samples and error inputs, for every operator that has a rule of ours.

By default each test takes a few samples. `STILLRUN_OPINFO=all` takes every sample, in more dtypes. The summary at the
end of the run counts the samples, and those that were skipped by reason.
"""

from collections import Counter

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import stillrun
from eager import assert_agree
from ops.opinfo import EVERYTHING, UNINITIALISED, Unfit, has_rule, make_program, other_shapes, spread

# The samples use deprecated and unusual forms on purpose.
pytestmark = pytest.mark.filterwarnings("ignore")

QUICK_SAMPLES = {torch.float32: 8, torch.int64: 2, torch.bool: 2, torch.float64: 1}
DTYPES = [*QUICK_SAMPLES, *([torch.int32, torch.uint8, torch.bfloat16, torch.complex64] if EVERYTHING else [])]

# ATen's zeta function sums a term for each unit that its argument lies below zero, which takes minutes on these.
SLOW_ON_EXTREMES = {"polygamma", "special.polygamma", "special.zeta"}


def variants():
    for op in op_db:
        skip = [pytest.mark.skip(reason="its result is uninitialised")] if op.name in UNINITIALISED else []
        if has_rule(op):
            yield pytest.param(op, False, id=op.full_name, marks=skip)
        if has_rule(op, in_place=True) and op.inplace_variant:
            yield pytest.param(op, True, id=f"{op.full_name}_", marks=skip)


VARIANTS = list(variants())


def some(samples, count):
    return samples if EVERYTHING else spread(samples, count)


def compare(op, in_place, samples, record_property):
    tally = Counter()
    for index, sample in enumerate(samples):
        try:
            program = make_program(op, sample, in_place)
        except Unfit as reason:
            tally[f"skipped: {reason}"] += 1
            continue
        calls = [program.tensors, other_shapes(program.tensors), program.tensors]
        try:
            fast = stillrun.compile(program.scripted, debug=index % 2 == 1)
            assert_agree(fast, program.eager, calls, may_raise=True, floor=1.0)
        except Exception as error:
            error.add_note(program.source + "\n".join(f"{x.dtype}{list(x.shape)}/{x.stride()}" for x in calls[0]))
            raise
        tally["compared, an error" if program.raises else "compared, a result"] += 1
    record_property("OpInfo samples", dict(tally))
    if not any(key.startswith("compared") for key in tally):
        pytest.skip("; ".join(key.removeprefix("skipped: ") for key in tally) or "no samples")


@pytest.mark.parametrize(("op", "in_place"), VARIANTS)
def test_samples_match_eager(op, in_place, record_property):
    samples = []
    for dtype in DTYPES:
        if dtype in op.supported_dtypes("cpu"):
            # Reference inputs add strided, large and extreme values. The methods that wrap these functions walk the
            # Python stack for each sample, which takes longer than the test.
            extremes = EVERYTHING and dtype == torch.float32 and op.name not in SLOW_ON_EXTREMES
            make = (extremes and op.reference_inputs_func) or op.sample_inputs_func
            samples += some(list(make(op, "cpu", dtype, False)), QUICK_SAMPLES.get(dtype))
    compare(op, in_place, samples, record_property)


@pytest.mark.parametrize(("op", "in_place"), [variant for variant in VARIANTS if variant.values[0].error_inputs_func])
def test_error_inputs_raise_as_in_eager(op, in_place, record_property):
    samples = [error.sample_input for error in op.error_inputs_func(op, "cpu")]
    compare(op, in_place, some(samples, 8), record_property)
