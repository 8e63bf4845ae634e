"""PyTorch's OpInfo samples, as Python spells each operator, through an export and through `accelerate`.

By default each test takes a sample or two of an operator that has a rule of ours. `STILLRUN_OPINFO=all` takes every
operator and more samples, and exports for all sizes.
"""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from captures import COMPARED, through_accelerate, through_export
from eager import is_plain
from ops.opinfo import EVERYTHING, UNINITIALISED, has_rule, is_dense, other_shapes, spread

pytestmark = pytest.mark.filterwarnings("ignore")

OPERATORS = [op for op in op_db if (EVERYTHING or has_rule(op)) and op.name not in UNINITIALISED]
# Each with the samples that it takes.
CAPTURES = {
    "accelerate": (through_accelerate, 8 if EVERYTHING else 2),
    "export": (partial(through_export, dynamic=EVERYTHING), 2 if EVERYTHING else 1),
}


# Where offsets do not cover the data, ATen leaves part of the result uninitialised, so these keep their shapes.
FIXED_SHAPES = {"_segment_reduce"}


@pytest.fixture(autouse=True)
def without_seeds_of_their_own(monkeypatch):
    """A random operator's OpInfo sets a seed within the call, which no capture keeps. We set one around it."""
    monkeypatch.setattr(common_methods_invocations, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))


class Sample(nn.Module):
    """Takes the sample's tensors. It copies operands and results, so that those lie in planned memory."""

    def __init__(self, op, sample):
        super().__init__()
        leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.constants = [None if isinstance(x, Tensor) else x for x in leaves]
        self.places = {i: is_dense(x) for i, x in enumerate(leaves) if isinstance(x, Tensor)}
        self.function, self.nest = op.op, lambda values: spec.unflatten(values)
        self.eval()

    def forward(self, *tensors):
        leaves = list(self.constants)
        for (place, is_copied), x in zip(self.places.items(), tensors, strict=True):
            leaves[place] = x.clone() if is_copied else x
        first, args, kwargs = self.nest(leaves)
        results = pytree.tree_leaves(self.function(first, *args, **kwargs))
        return [x.clone() if isinstance(x, Tensor) else x for x in results]


def tensors_of(sample):
    leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    return tuple(x.detach() for x in leaves if isinstance(x, Tensor))


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.full_name)
def test_samples_match_eager(op, capture, record_property):
    dtype = next((x for x in (torch.float32, torch.int64, torch.complex64) if x in op.supported_dtypes("cpu")), None)
    samples = list(op.sample_inputs_func(op, "cpu", dtype, False)) if dtype else []
    samples = [one for one in samples if all(map(is_plain, tensors_of(one)))]
    samples.sort(key=lambda one: -sum(x.numel() for x in tensors_of(one)))  # Many have no elements, or just one.
    compare, count = CAPTURES[capture]
    tally = Counter()
    for sample in spread(samples, count):
        tensors = tensors_of(sample)
        others = tensors if op.name in FIXED_SHAPES else other_shapes(tensors)
        try:
            tally[compare(Sample(op, sample), [tensors, others, tensors])] += 1
        except Exception as error:
            error.add_note(sample.summary())
            raise
    record_property(f"OpInfo samples through {capture}", dict(tally))
    if COMPARED not in tally:
        pytest.skip("; ".join(tally) or "no samples")
