"""A write through a result counts as a write to what it views, as autograd and the frozen backend need."""

import pytest
import torch
from torch import nn

import stillrun
from eager import assert_same, define


@pytest.mark.parametrize(
    "result",
    ["x, x[1:]", "x, x.as_strided([2], [1], 1)", "x, x.detach()", "x, x.vsplit(2)[1]", "y, y[1:]", "y[0], y.t()"],
)
def test_a_view_shares_the_version_of_its_base(result):
    script, _ = define(f"def forward(x):\n    y = x + 1\n    return {result}")
    base, view = stillrun.compile(script)(torch.ones(2, 3))
    before = base._version
    view.mul_(5)
    assert base._version == before + 1


@torch.library.custom_op("versions::double_each", mutates_args=["tensors"])
def double_each(tensors: list[torch.Tensor]) -> torch.Tensor:
    for tensor in tensors:
        tensor.numpy()[:] *= 2
    return torch.ones(3)


def test_backward_notices_a_write_through_a_returned_view():
    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    loss = (weight * x).sum()
    stillrun.compile(define("def forward(x):\n    return x[1:]")[0])(x).mul_(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("write", ["x.as_strided([2], [1], 1).erfinv_()", "x = torch.ops.versions.double_each([x])"])
def test_a_write_in_the_fallback_counts(write):
    x = torch.zeros(3)
    stillrun.compile(define(f"def forward(x):\n    {write}\n    return x + 1")[0])(x)
    assert x._version > 0


def test_the_frozen_backend_sees_a_write_through_a_view_of_a_weight():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.weight[0]

    model, x = Model(3, 3).requires_grad_(False), torch.randn(2, 3)
    compiled = torch.compile(model, backend="stillrun", options={"freeze": True})
    compiled(x)[1].zero_()
    assert not model.weight[0].any()
    assert_same(compiled(x), model(x))
