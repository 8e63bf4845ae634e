"""Calls under the caller's dispatch modes and transforms, which see each operator and leave nothing behind."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import stillrun
from eager import Observer, assert_agree, assert_same, randn


class Halved(nn.Module):
    """It has a bias that planning folds, a constant that depends on the shape, a branch and a loop."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        y = self.linear(x) * 0.5 + torch.arange(8)
        for _ in range(5):
            y = y.tanh() if x.dim() > 1 else y.sin()
        return y


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(3)

    def forward(self, x):
        self.last = self.last + x
        return self.last * 1


class Zeroing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 0 if function.name().startswith(("aten::arange", "aten::mul")) else result


@pytest.fixture(params=["scripted", "exported"])
def pair(request):
    model = Halved().eval().requires_grad_(False)
    fast = stillrun.compile(model) if request.param == "scripted" else stillrun.compile(model, torch.randn(2, 8))
    return fast, model


def test_a_first_call_under_fake_tensors_spoils_no_later_one(pair):
    fast, model = pair
    x = torch.randn(2, 8)
    with FakeTensorMode(allow_non_fake_inputs=True):
        result = fast(x)
    assert isinstance(result, FakeTensor) and result.shape == (2, 8)
    assert_agree(fast, model, [(x,)])
    assert fast.stats().plans == 1


def test_a_mode_that_changes_operators_changes_that_call_alone(pair):
    fast, model = pair
    x = torch.randn(2, 8)
    for _ in range(2):
        with Zeroing():
            got, want = fast(x), model(x)
        assert_same(got, want)
        assert not got.any()
        assert_agree(fast, model, [(x,)])


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}])
def test_make_fx_records_the_computation(pair, is_planned, options):
    fast, model = pair
    x = torch.randn(2, 8)
    if is_planned:
        fast(x)
    assert_same(make_fx(lambda x: fast(x), **options)(x)(x + 1), model(x + 1))


def test_flops_are_counted_and_vmap_maps(pair):
    fast, model = pair
    x = torch.randn(3, 2, 8)
    with FlopCounterMode(display=False) as counter:
        fast(x[0])
    assert counter.get_total_flops() == 2 * 2 * 8 * 8
    assert_same(torch.vmap(fast)(x), model(x))


def test_a_function_mode_leaves_the_plans_in_use(pair):
    fast, model = pair
    with torch.device("cpu"):
        assert_agree(fast, model, [randn((2, 8))])
    assert fast.stats().plans == 1


def test_work_on_the_model_itself_is_hidden_from_a_mode():
    model, x = Halved().eval(), torch.randn(2, 8)
    with Zeroing():
        fast = stillrun.compile(model)
        copies = [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), stillrun.compile(model, x)]
    with Observer() as observer:
        assert not fast.explain(x).fallback_ops
    assert observer.seen == []
    for each in (fast, *copies):
        assert_agree(each, model, [(x,)])


def test_fake_tensors_do_not_get_into_state():
    model, x = Remembering(), torch.ones(3)
    fast = stillrun.compile(model)
    with pytest.raises(RuntimeError, match=r"writes state.*FakeTensorMode"), FakeTensorMode(allow_non_fake_inputs=True):
        fast(x)
    assert_agree(fast, model, [(x,), (x,)])
