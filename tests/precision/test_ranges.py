"""Inputs and weights whose ranges are not what the scales were made for."""

import pytest
import torch
from torch import nn

import stillrun
from narrow import error, mlp


def convolutions():
    return nn.Sequential(
        nn.Conv2d(8, 24, 3), nn.ReLU(), nn.Conv2d(24, 20, 3, padding=1), nn.ReLU(), nn.Conv2d(20, 9, 1)
    )


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("make", "shape"), [(mlp, (37, 300)), (mlp, (1, 300)), (convolutions, (2, 8, 13, 11))])
def test_calibrated_int8_follows_larger_inputs_and_then_is_as_before(make, shape, threads):
    torch.set_num_threads(threads)
    model, x = make().eval(), torch.randn(shape)
    fast = stillrun.compile(model, x, precision="int8", calibration=list(torch.randn(16, *shape)))
    before = fast(x)
    for larger in (3 * x, 1000 * x, x - 10, x.abs() * 20):
        assert error(fast(larger), model(larger)) < 0.06
    assert torch.equal(fast(x), before)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_largest_finite_input_gives_finite_results(precision):
    model, x = nn.Linear(64, 32).eval(), torch.randn(3, 64)
    x[0, 0] = torch.finfo().max
    assert stillrun.compile(model, precision=precision)(x).isfinite().all()


def test_an_empty_batch_leaves_the_weights_packed():
    fast = stillrun.compile(mlp(), x := torch.randn(4, 300), precision="int8")
    before = fast.stats().weight_bytes
    assert fast(x[:0]).shape == (0, 67) and fast.stats().weight_bytes == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_int4_keeps_the_small_weights_of_large_inputs(dtype, tmp_path):
    model, x = nn.Linear(300, 77).eval().requires_grad_(False), torch.randn(20, 300)
    model.weight[:, ::25] /= 12
    x[:, ::25] *= 12
    model, x = model.to(dtype), x.to(dtype)
    fast = stillrun.compile(model, x, precision="int4")
    fast.save(tmp_path / "model")
    assert error(fast(x), model(x)) < 0.1 and torch.equal(stillrun.load(tmp_path / "model")(x), fast(x))
    torch.set_num_threads(3)
    assert torch.equal(stillrun.compile(model, x, precision="int4")(x), fast(x))
