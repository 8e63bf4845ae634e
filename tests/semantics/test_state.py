"""State, randomness, training mode, and who owns what."""

import copy
import gc
import warnings

import pytest
import torch
from torch import Tensor, nn

import stillrun
from benchmarks.workloads import mlp
from eager import assert_agree, assert_same, check, randn
from stillrun._compat import torchscript as jit


class Memory(nn.Module):
    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("gain", torch.ones(3))
        self.history = []

    def forward(self, x):
        self.total[1:].add_(x[1:])
        self.history.append(x * self.gain)
        return torch.stack(self.history).sum(0) + self.total

    @torch.jit.export
    def reset(self, gain: float = 2.0):
        self.total.zero_()
        self.gain.fill_(gain)
        self.history.clear()

    @torch.jit.export
    def peek(self):
        return self.total


def test_exported_methods_see_the_state_of_forward():
    def session(model, x):
        results = [model(x), model(x), model.peek().clone()]
        model.reset(gain=3.0)
        return [*results, model(x), model.peek().clone()]

    x = torch.randn(3)
    assert_same(session(stillrun.compile(jit.script(Memory().eval())), x), session(Memory(), x))


def test_a_write_to_a_returned_buffer_reaches_the_model():
    fast = stillrun.compile(jit.script(Memory().eval()))
    fast.peek().fill_(5)
    assert fast(torch.zeros(3)).tolist() == [5, 5, 5]


def test_a_buffer_that_grows_is_planned_again():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(0, 4))

        def forward(self, key):
            self.keys = torch.cat([self.keys, key * 2])
            return (key @ self.keys.t()).softmax(-1)

    check(Cache(), [randn((1, 4)) for _ in range(6)], debug=True)


def test_a_buffer_shared_by_two_submodules_stays_shared():
    class Part(nn.Module):
        def __init__(self, shared):
            super().__init__()
            self.register_buffer("shared", shared)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            shared = torch.zeros(4)
            self.writer, self.reader = Part(shared), Part(shared[1:])

        def forward(self, x):
            self.writer.shared.add_(x)
            return self.reader.shared * 2

    check(Model(), [randn((4,)) for _ in range(3)])


def test_random_operators_draw_in_eagers_order():
    def model(x):
        torch.rand(3)
        twins = torch.randn(4) - torch.randn(4)
        for _ in range(5):
            x = x + torch.rand_like(x)
        return torch.dropout(x, 0.5, True) + twins

    scripted = jit.script(model)
    with torch.jit.optimized_execution(False):
        assert_agree(stillrun.compile(scripted), scripted, [randn((2, 4)), randn((7, 4)), randn((2, 4))])


@pytest.mark.parametrize("layers", [[nn.Dropout(0.5)], [nn.BatchNorm1d(6)], [nn.BatchNorm1d(6), nn.Dropout(0.2)]])
def test_training_mode_behaves_as_eager_with_one_warning(layers):
    model = nn.Sequential(nn.Linear(4, 6), *layers, nn.Tanh()).train()
    scripted = jit.script(copy.deepcopy(model))
    with pytest.warns(UserWarning, match="train") as caught:
        assert_agree(stillrun.compile(scripted), model, [randn((rows, 4)) for rows in (5, 3, 5)])
    assert len([warning for warning in caught if warning.category is UserWarning]) == 1


def test_training_mode_is_silent_where_it_changes_nothing():
    scripted = jit.script(mlp(4, 6, 2).train())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stillrun.compile(scripted)
    assert [warning for warning in caught if warning.category is UserWarning] == []


@pytest.mark.parametrize("linear", ["auto", "blas"])
def test_editing_the_source_never_changes_the_compiled_model(linear):
    model = nn.Sequential(mlp(4, 6, 6), nn.LayerNorm(6), nn.Dropout(0.5)).eval()
    original = copy.deepcopy(model)
    scripted = jit.script(model)
    fast = stillrun.compile(scripted, linear=linear)
    fast(torch.randn(2, 4))
    for parameter in scripted.parameters():
        parameter.data.mul_(-3)
    scripted.train()
    assert_agree(fast, original, [randn((2, 4)), randn((50, 4))])


def test_calls_never_change_the_source():
    scripted = jit.script(Memory().eval())
    stillrun.compile(scripted)(torch.ones(3))
    assert (scripted.total.tolist(), len(scripted.history)) == ([0, 0, 0], 0)


def test_results_outlive_the_model_and_may_be_written():
    model = mlp(4, 6, 2).eval()
    fast, x = stillrun.compile(jit.script(model)), torch.randn(3, 4)
    fast(x).fill_(7).resize_(100)
    kept = fast(x)
    del fast
    gc.collect()
    assert_same(kept, model(x))


def test_results_have_no_gradient_and_may_join_autograd():
    fast = stillrun.compile(jit.script(mlp(4, 6, 2).eval()))
    y = fast(torch.randn(3, 4, requires_grad=True))
    assert not y.requires_grad and not y.is_inference()
    weight = torch.ones(3, 2, requires_grad=True)
    (y * weight).sum().backward()
    assert_same(weight.grad, y)


def test_a_plan_made_in_inference_mode_serves_outside_it():
    fast = stillrun.compile(jit.script(Memory().eval()))
    with torch.inference_mode():
        fast(torch.ones(3))
    y = fast(torch.ones(3))
    assert y.add_(1).tolist() == [3, 5, 5]


def test_autocast_does_not_reach_into_a_call():
    model = mlp(4, 6, 2).eval()
    fast, x = stillrun.compile(jit.script(model), linear="blas"), torch.randn(3, 4)
    with torch.autocast("cpu"):
        y = fast(x)
    assert_same(y, model(x))
