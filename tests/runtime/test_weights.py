"""A packed weight gives up its source, and whoever needs that later still finds the right values."""

import pytest
import torch
from torch import Tensor, nn

from eager import check, kernels, randn


class Probed(nn.Module):
    """A layer, and other ways to look at its weight that come after the first call has packed it."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, way: str):
        weight = self.layer.weight
        if way == "step":
            return weight * x.sum()
        if way == "fold":
            return weight.flatten().narrow(0, 0, x.size(0) * 9).cumsum(0)
        if way == "fallback":
            return torch.kron(x.flatten()[:2], weight)
        if way == "handed on":
            part = weight.narrow(0, 0, x.size(0))
            return part * x.nonzero().size(0)
        return self.layer(x)


LAYERS = {
    "panels": (lambda: nn.Linear(37, 19), (2, 37)),
    "columns": (lambda: nn.Linear(37, 2), (2, 37)),
    "groups": (lambda: nn.Conv2d(6, 10, 5, groups=2), (1, 6, 9, 9)),
    "depthwise": (lambda: nn.Conv2d(11, 11, 3, groups=11), (1, 11, 9, 9)),
    "winograd": (lambda: nn.Conv2d(40, 35, 3), (1, 40, 34, 34)),
}


@pytest.mark.parametrize("way", ["step", "fold", "fallback", "handed on"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_packed_weight_can_still_be_read(name, way):
    make, shape = LAYERS[name]
    (x,) = randn(shape)
    check(Probed(make()), [(x, "layer"), (x, way), (x, "layer")])


def test_a_weight_is_packed_again_for_another_kernel():
    calls = [randn((1, 48, side, side)) for side in (40, 3, 8, 40)]
    fast = check(nn.Conv2d(48, 48, 3), calls)
    assert {"winograd", "convolution"} <= {kernel for args in calls for kernel in kernels(fast.explain(*args))}


def test_the_fallback_takes_an_empty_batch_after_a_full_one():
    check(nn.Linear(9, 21), [randn((rows, 9)) for rows in (3, 0, 3)])


def test_state_that_starts_as_a_packed_weight_can_be_read():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = self.last = torch.randn(9, 9)

        def forward(self, x: Tensor, swap: bool):
            if swap:
                y, self.last = self.last + 1, x
                return y
            return x @ self.weight

    check(Model(), [(*randn((9, 9)), swap) for swap in (False, True, True, False)])
