"""Tells a wrong kernel from a model that makes much of the last bit of a sum, as one that rounds or ranks does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stillrun._compat.dispatch import operators_through
from stillrun._model import Model
from stillrun._support.call import Call, outcome
from stillrun._verify.check import check_within_rounding
from stillrun._verify.compare import compare
from stillrun._verify.originals import copy_of

# In units of a dtype's last place. A long sum that is taken in another order differs by some of those.
NOISES = (1, 2, 4, 8, 16, 32)


def check_kernels(fast: Model, reference: Model, example: Call) -> None:
    """Raises if a model differs from the same program on ATen's operators by more than rounding can explain."""
    try:
        check_within_rounding(fast, reference, [example])
    except AssertionError as difference:
        if not is_sensitive(lambda: outcome(copy_of(reference), example)):
            raise RuntimeError(
                f"stillrun: a bug. On the examples, its kernels give another answer than ATen's. {difference}"
            ) from None


def is_sensitive(work: Callable[[], Any]) -> bool:
    """Whether a rounding error in each operator is enough to change the result beyond the tolerance."""
    expected, generator = work(), torch.Generator().manual_seed(0)

    def differs_with(noise: int) -> bool:
        def run(op: Any, args: Any, kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            is_new = type(result) is Tensor and not any(one.alias_info for one in op._schema.returns)
            if not (is_new and result.is_floating_point() and result.layout == torch.strided):
                return result
            factors = torch.empty_like(result).uniform_(-1, 1, generator=generator)
            return factors.mul_(noise * torch.finfo(result.dtype).eps).add_(1).mul_(result)

        with operators_through(run):
            got = work()
        return not compare(got, expected, "").is_tolerable

    return any(map(differs_with, NOISES))
