"""A bad call gets an error that names what is wrong, and leaves the model usable."""

import pytest
import torch
from torch import Tensor, nn

import stillrun
from eager import assert_same, randn
from stillrun._compat import torchscript as jit


def blend(image: Tensor, layers: list[Tensor], repeats: int = 2):
    if repeats < 0:
        raise ValueError(f"repeats must not be negative, got {repeats}")
    assert image.dim() == 1, "one image at a time"
    return image * repeats + layers[0]


X, Y = torch.arange(3.0), torch.ones(3)


@pytest.mark.parametrize(
    ("args", "kwargs", "named"),
    [
        pytest.param((X,), {}, "layers", id="missing"),
        pytest.param((X, [Y], 1, 2), {}, "argument", id="too many"),
        pytest.param((X, [Y]), {"depth": 1}, "depth", id="unknown keyword"),
        pytest.param((X, [Y]), {"image": X}, "image", id="given twice"),
        pytest.param(("photo", [Y]), {}, "image", id="string for tensor"),
        pytest.param((None, [Y]), {}, "image", id="none for tensor"),
        pytest.param((X, [Y, "mask"]), {}, "layers", id="string in list"),
        pytest.param((X, [Y], "twice"), {}, "repeats", id="string for int"),
        pytest.param((X.to("meta"), [Y]), {}, "(?s)(?=.*image)(?=.*meta)", id="other device"),
        pytest.param((X, [Y.to("meta")]), {}, "(?s)(?=.*layers)(?=.*meta)", id="other device in list"),
    ],
)
def test_a_wrong_argument_is_named(args, kwargs, named):
    fast = stillrun.compile(jit.script(blend))
    for _ in range(2):
        with pytest.raises((TypeError, RuntimeError), match=named):
            fast(*args, **kwargs)
        assert_same(fast(X, [Y]), blend(X, [Y]))


@pytest.mark.parametrize(
    ("args", "message"),
    [((X, [Y], -4), "repeats must not be negative, got -4"), ((X[None], [Y]), "one image at a time")],
)
def test_a_models_own_error_keeps_its_message(args, message):
    fast = stillrun.compile(jit.script(blend))
    for _ in range(2):
        with pytest.raises(Exception, match=message):
            fast(*args)
        assert_same(fast(X, [Y]), blend(X, [Y]))


def test_mismatched_shapes_are_in_the_message():
    fast = stillrun.compile(jit.script(nn.Linear(13, 3).eval()))
    with pytest.raises(RuntimeError, match=r"(?s)(?=.*17)(?=.*13)"):
        fast(*randn((2, 17)))


def test_an_unknown_linear_mode_is_named():
    with pytest.raises((ValueError, RuntimeError), match="fastest"):
        stillrun.compile(jit.script(blend), linear="fastest")


def test_something_that_is_no_model_is_refused():
    with pytest.raises(TypeError, match="int"):
        stillrun.compile(42)


def test_an_unknown_method_is_an_attribute_error():
    with pytest.raises(AttributeError, match="decode"):
        stillrun.compile(jit.script(nn.ReLU())).decode(X)
