"""`stillrun.check` finds a wrong answer, and changes nothing."""

import pytest
import torch
from torch import nn

import stillrun
from stillrun._compat import torchscript as jit


class Mean(nn.Module):
    def forward(self, x):
        return x.sum(0) / len(x)  # A trace keeps the length as a constant.


class Accumulate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total.add_(x.mul_(2))
        return self.total + torch.rand(3)


def refuse(x):
    raise RuntimeError("not this input")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_that_is_wrong_at_another_shape_is_caught():
    model, x = Mean(), torch.rand(2, 3)
    fast = stillrun.compile(jit.trace(model, x))
    assert stillrun.check(fast, model, [x]).is_tolerable
    with pytest.raises(AssertionError, match=r"call 1, result\[\d\]") as error:
        stillrun.check(fast, model, [x, torch.rand(5, 3)])
    assert error.value.args[0].error > error.value.args[0].tolerance


def test_the_largest_tolerable_difference_is_returned():
    difference = stillrun.check(lambda x: x + torch.tensor([1e-6, 1e-4]), lambda x: x, torch.ones(2))
    assert (difference.place, difference.error) == ("call 0, result[1]", pytest.approx(1e-4, rel=0.01))


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,), lambda x: {"x": x}, lambda x: [(x,), [x], {"x": x}, x]])
def test_a_set_of_inputs_takes_each_form(form):
    with pytest.raises(AssertionError, match="got 3 and expected 2"):
        stillrun.check(lambda x: x * 3, lambda x: x * 2, form(torch.ones(1)))


@pytest.mark.parametrize(
    "convert", [lambda model: model, jit.script, lambda model: torch.export.export(model, (torch.ones(3),))]
)
def test_state_inputs_and_seed_stay_as_they_are(convert):
    model, x = Accumulate().eval(), torch.ones(3)
    original = convert(model)
    fast, seed = stillrun.compile(original), torch.get_rng_state()
    stillrun.check(fast, original, [x, x])
    assert torch.equal(torch.get_rng_state(), seed)
    assert (x.tolist(), model.total.tolist()) == ([1, 1, 1], [0, 0, 0])
    assert fast(x).floor().tolist() == [2, 2, 2]


def test_a_missed_write_to_an_argument_is_caught():
    with pytest.raises(AssertionError, match="arguments"):
        stillrun.check(torch.relu, torch.relu_, -torch.ones(2))


@pytest.mark.parametrize("models", [(refuse, torch.relu), (torch.relu, refuse)])
def test_an_error_of_one_model_is_a_mismatch(models):
    with pytest.raises(AssertionError, match="not this input"):
        stillrun.check(*models, torch.ones(2))


@pytest.mark.parametrize(("inputs", "cause"), [([], "at least one"), (torch.ones(2), "nothing was.*not this input")])
def test_checking_nothing_is_an_error(inputs, cause):
    with pytest.raises(ValueError, match=cause):
        stillrun.check(refuse, refuse, inputs)


def test_a_mask_value_does_not_hide_an_error_beside_it():
    def masked(x):
        return x.masked_fill(torch.ones(4, 4).triu(1) > 0, -1e9)

    assert stillrun.check(masked, masked, torch.randn(4, 4)).error == 0
    with pytest.raises(AssertionError):
        stillrun.check(lambda x: masked(x + 0.1), masked, torch.randn(4, 4))
