"""A compiled model as a custom class, from Python and from TorchScript."""

import pytest
import torch
from torch import Tensor, nn

import stillrun
from eager import assert_same, randn
from stillrun._compat import torchscript as jit


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x: Tensor, y: Tensor):
        h = self.linear(x)
        return h.relu(), [h + y, y * 2]

    @torch.jit.export
    def scaled(self, named: dict[str, Tensor], gain: float):
        return self.linear(named["x"]) * gain, len(named)


@pytest.fixture
def model():
    return TwoHeads().eval()


@pytest.fixture
def fast(model):
    return stillrun.compile(jit.script(model))


def flattened(model, x, y):
    first, rest = model(x, y)
    return [first, *rest]


def test_run_returns_the_flattened_leaves(model, fast):
    for rows in (2, 5, 2):
        x, y = randn((rows, 4), (rows, 3))
        assert_same(torch.ops.stillrun.run(fast.handle, [x, y]), flattened(model, x, y))


def test_run_works_inside_a_scripted_function(model, fast):
    @jit.script
    def outer(handle: torch.classes.stillrun.Model, x: Tensor, y: Tensor):
        return torch.ops.stillrun.run(handle, [x + 1, y])

    for rows in (2, 5, 2):
        x, y = randn((rows, 4), (rows, 3))
        assert_same(outer(fast.handle, x, y), flattened(model, x + 1, y))


class Outer(nn.Module):
    def __init__(self, handle):
        super().__init__()
        self.handle = handle

    def forward(self, x: Tensor, y: Tensor):
        return torch.ops.stillrun.run(self.handle, [x, y])[1].tanh()


def test_a_handle_is_an_attribute_of_a_scripted_module(model, fast):
    x, y = randn((2, 4), (2, 3))
    assert_same(jit.script(Outer(fast.handle))(x, y), flattened(model, x, y)[1].tanh())


def test_a_model_that_holds_a_handle_compiles_too(model, fast):
    x, y = randn((2, 4), (2, 3))
    outer = stillrun.compile(jit.script(Outer(fast.handle).eval()))
    assert_same(outer(x, y), flattened(model, x, y)[1].tanh())


def test_call_takes_any_signature(model, fast):
    args = {"x": torch.randn(2, 4)}, 1.5
    assert_same(fast.handle.call("scaled", args), model.scaled(*args))


def test_a_handle_outlives_its_python_wrapper(model):
    handle = stillrun.compile(jit.script(model)).handle
    x, y = randn((2, 4), (2, 3))
    assert_same(torch.ops.stillrun.run(handle, [x, y]), flattened(model, x, y))


def test_run_names_a_missing_argument(fast):
    with pytest.raises((TypeError, RuntimeError), match=r"\by\b"):
        torch.ops.stillrun.run(fast.handle, [torch.randn(2, 4)])


def test_call_names_an_unknown_method(fast):
    with pytest.raises((AttributeError, RuntimeError), match="decode"):
        fast.handle.call("decode", (1,))
