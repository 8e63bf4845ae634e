"""`compile` takes the modules that export takes, and keeps dynamic each dimension that can be."""

import dataclasses
import pickle
import threading
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.nn.attention.flex_attention import flex_attention
from torch.utils import _pytree as pytree
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import stillrun
from eager import Lambda, assert_agree, assert_same, kernels, randn
from stillrun._capture import exporting
from stillrun._weights.draft import Draft

WINDOW = torch.hann_window(8)


def spectrum(x):
    return torch.stft(x, 8, 2, window=WINDOW, return_complex=True)


ANY_SIZE = {
    "istft": lambda x: torch.istft(spectrum(x), 8, 2, window=WINDOW, length=x.size(-1)) + x,
    "istft_to_its_own_length": lambda x: (y := spectrum(x).istft(8, 2, window=WINDOW)) * y.size(1),
    "max_pool1d": lambda x: (y := F.max_pool1d(x[None], 3, 2, 1, ceil_mode=True)) * y.size(2),
    "max_pool1d_by_default": lambda x: (y := nn.MaxPool1d(2)(x)) * y.size(1),
    "linspace": lambda x: x * torch.linspace(0, 1, x.size(1)) + torch.logspace(0, 1, steps=x.size(1)),
    "window": lambda x: x * torch.hann_window(x.size(1), dtype=torch.float64),
    "frequencies": lambda x: (x * torch.fft.fftfreq(x.size(1)), torch.fft.rfft(x) * torch.fft.rfftfreq(x.size(1))),
    "kron": lambda x: (y := torch.kron(x, WINDOW)) * y.numel(),
    "take_along_dim": lambda x: x.take_along_dim(x.argsort(1)[:1], dim=1) + x,
    "multi_dot": lambda x: torch.linalg.multi_dot([x, x.T, x]) + x,
    "round": lambda x: x[:, : round(x.size(1) * 0.5)] + 1,
    "integer_power": lambda x: x.long() * 0 + 3 ** (7 * x.size(0)),
    "vmap": lambda x: torch.vmap(torch.dot)(x, x),
    "map": lambda x: map_rows(lambda row, y: row.sin() + y.sum(0), x, x * 2),
    "scan": lambda x: scan(lambda total, row: (total + row, total * row), x[0] * 0, x),
    "associative_scan": lambda x: associative_scan(torch.add, x, 0, combine_mode="pointwise"),
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_every_dimension_stays_dynamic(name):
    function = ANY_SIZE[name]
    fast = stillrun.compile(Lambda(function), randn((3, 20)))
    assert_agree(fast, function, [randn((4, 20)), randn((5, 27))])


def test_a_power_of_sizes_past_64_bits_is_refused():
    fast = stillrun.compile(Lambda(ANY_SIZE["integer_power"]), randn((3, 2)))
    with pytest.raises((OverflowError, ValueError), match=r"64 bits|exported for"):
        fast(*randn((6, 2)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_takes_any_length_after_another_export(kind):
    with torch.no_grad():
        torch.export.export(kind(3, 3).eval(), randn((2, 2, 3)))
    model = kind(4, 4, batch_first=True, bidirectional=True).eval()
    assert_agree(stillrun.compile(model, randn((2, 5, 4))), model, [randn((3, 7, 4))])


@pytest.mark.parametrize("scale", [np.sqrt, lambda size: round(size / 3, 1)], ids=["numpy", "digits"])
def test_one_fixed_size_leaves_the_others_dynamic(scale):
    model = Lambda(lambda q, k, other: (q @ k.mT / scale(q.size(-1)), other * 2))
    fast = stillrun.compile(model, randn((2, 5, 16), (2, 5, 16), (1, 4, 16)))
    assert_agree(fast, model, [randn((3, 6, 16), (3, 7, 16), (2, 3, 9))])
    with pytest.raises(ValueError, match="size 8 in dimension 2, but the model was exported for exactly 16"):
        fast(*randn((2, 5, 8), (2, 5, 8), (1, 4, 16)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    def attend(q, k, slopes):
        def bias(score, batch, head, i, j):
            return torch.where(i >= j, score + slopes[head] * (j - i), -torch.inf)

        return flex_attention(q, k, k * 2, score_mod=bias, enable_gqa=True)

    args = randn((2, 4, 5, 8), (2, 2, 6, 8), (4,))
    assert_agree(stillrun.compile(Lambda(attend), args), attend, [randn((2, 4, 5, 8), (2, 2, 6, 8), (4,))])


class Optional(nn.Module):
    def forward(self, x, positions=None, gain=2, *, flip=False):
        x = x * gain if positions is None else x + positions
        return x.flip(0) if flip else x


@pytest.mark.parametrize("given", [{}, {"positions": None}, {"gain": 2}, {"flip": False}])
def test_an_argument_at_its_default_is_one_left_out(given):
    x = torch.randn(2, 3)
    fast = stillrun.compile(Optional(), x, given)
    for model in (fast, fast.forward, pickle.loads(pickle.dumps(fast))):
        for args, kwargs in [
            ((), {}),
            ((None,), {}),
            ((None, 2), {"flip": False}),
            ((), {"gain": 2, "positions": None}),
        ]:
            assert_same(model(x, *args, **kwargs), x * 2)
    assert kernels(fast.explain(x, positions=None)) == ["elementwise"]
    for kwargs, cause in [({"positions": x}, "positions"), ({"gain": 3}, "gain"), ({"flip": True}, "flip")]:
        with pytest.raises((TypeError, ValueError), match=cause):
            fast(x, **kwargs)


class Embedder(nn.Embedding):
    def forward(self, features, history, returns_them):
        features["embedding"] = super().forward(features.pop("ids")).mean(1)
        if history is not None:
            history.append(features["embedding"] * 2)
        return features if returns_them else features["embedding"] + 1


@pytest.mark.parametrize("returns_them", [True, False])
@pytest.mark.parametrize("history", [None, [torch.ones(2)]])
def test_edits_to_a_dict_or_a_list_reach_the_caller(history, returns_them):
    def call(rows):
        return {"ids": torch.randint(10, (rows, 5)), "name": "text"}, history and list(history), returns_them

    model = Embedder(10, 4).eval()
    fast = pickle.loads(pickle.dumps(stillrun.compile(model, call(2))))
    assert_agree(fast, model, [call(3)])
    args = call(2)
    assert (fast(*args) is args[0]) == returns_them


@dataclasses.dataclass
class Keyless:
    sample: torch.Tensor


pytree.register_pytree_node(Keyless, lambda y: ([y.sample], None), lambda leaves, _: Keyless(*leaves))


def test_a_class_that_was_registered_without_keys():
    model, x = Lambda(lambda x: Keyless(x + 1)), torch.randn(2, 4)
    fast = stillrun.compile(model, x)
    assert_same(fast(x).sample, x + 1)
    with pytest.raises(AssertionError, match=r"result\[0\]"):
        stillrun.check(fast, lambda x: Keyless(x + 2), x)


def test_what_deepcopy_refuses_is_no_obstacle():
    class Policy(nn.Linear):
        def forward(self, x):
            self.last = torch.distributions.Normal(super().forward(x), 1.0)
            return self.last.mean

    model, x = Policy(4, 2).eval(), torch.randn(2, 4)
    model.lock, model.kept = threading.Lock(), [{"activation": model(x)}]
    last = model.last
    fast = stillrun.compile(model, x)
    assert model.last is last
    assert_agree(fast, model, [randn((3, 4))])


def test_a_model_that_makes_much_of_rounding_is_accepted():
    def quantise(x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return (x / scale).round() * scale

    model = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(384, 384), nn.GELU(), Lambda(quantise))))
    x = torch.randn(512, 384)
    fast = stillrun.compile(model.eval(), x)
    assert (fast(x) - model(x)).abs().max() <= 4 * model(x).abs().max() / 127  # a few steps of the last rounding


def test_a_model_that_sets_the_seed_is_refused():
    def noisy(x):
        torch.manual_seed(5)
        return x + torch.rand(3)

    torch.rand(1)
    with pytest.raises(RuntimeError, match="sets no seed"):
        stillrun.compile(Lambda(noisy), torch.ones(3))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm(16)}, {"enable_nested_tensor": False}])
def test_an_encoder_has_eagers_values_at_the_padding(options):
    class Padded(nn.TransformerEncoder):
        def forward(self, x, padding):
            return super().forward(x, src_key_padding_mask=padding)

    model = Padded(nn.TransformerEncoderLayer(16, 4, 24, batch_first=True), 2, **options).eval()
    fast = stillrun.compile(model, (torch.randn(2, 6, 16), torch.zeros(2, 6, dtype=torch.bool)))
    at_the_end = torch.arange(5) >= torch.tensor([[5], [3], [1]])
    for padding in (at_the_end, at_the_end.flip(1)):
        x = torch.randn(3, 5, 16)
        with torch.no_grad():
            torch.testing.assert_close(fast(x, padding), model(x, padding), atol=1e-4, rtol=1e-4)
    assert not fast.explain(x, padding).fallback_ops


def quantised():
    model = nn.Sequential(nn.Linear(64, 32)).eval().requires_grad_(False)
    quantize_(model, Int8WeightOnlyConfig())
    return model


def test_weights_that_are_tensor_subclasses_are_taken_apart():
    model = quantised()
    assert_agree(pickle.loads(pickle.dumps(stillrun.compile(model, randn((3, 64))))), model, [randn((5, 64))])


def test_the_backend_leaves_tensor_subclasses_to_eager():
    model = quantised()
    with pytest.warns(UserWarning, match="tensor subclass"):
        assert_agree(torch.compile(model, backend="stillrun"), model, [randn((3, 64))])


def test_the_backend_takes_a_name():
    assert_agree(torch.compile(lambda x: x.sin(), backend="stillrun", name="encoder"), torch.sin, [randn((3,))])


@pytest.mark.parametrize("rows", [1, 2])
def test_a_refusal_names_the_dimension_at_fault(rows):
    def windows(x):
        x = x + 1 if x.size(0) == 1 else x
        return x * 2 if x.size(2) % 4 == 0 else x * 3

    fast = stillrun.compile(Lambda(windows), randn((1, 3, 8)))
    with pytest.raises(ValueError, match=r"input 'args_0' has size 9 in dimension 2, but"):
        fast(*randn((rows, 3, 9)))


def test_the_self_check_fails_on_a_wrong_kernel_but_not_on_a_model_that_rounds(monkeypatch):
    x, build = torch.randn(40, 64), Draft.build
    linear = nn.Linear(64, 64).eval()
    stillrun.compile(nn.Sequential(linear, Lambda(lambda y: (y * 1e6).round() % 2)).eval(), x)
    wrong = stillrun.compile(Lambda(lambda x: x @ linear.weight.detach().t()), x)
    monkeypatch.setattr(Draft, "build", lambda *args: (build(*args), wrong)[1])
    with pytest.raises(RuntimeError, match="its kernels give another answer"):
        stillrun.compile(linear, x)


def test_a_size_is_refused_for_its_own_sake_and_not_for_another_exports():
    class Gridded(nn.Conv2d):
        shape = grid = None

        def forward(self, x):
            if self.shape != (y := super().forward(x)).shape:
                self.shape, self.grid = y.shape, torch.arange(y.size(2) * y.size(3))
            return y.flatten(2) + self.grid

    (model := Gridded(3, 4, 2, 2).eval())(x := torch.ones(1, 3, 8, 12))
    with pytest.raises(ValueError, match=r"dimension [23]"):
        stillrun.compile(model, x)(torch.ones(1, 3, 10, 10))


def test_the_sign_of_a_constant_zero_counts():
    fast = stillrun.compile(Lambda(torch.copysign), (x := torch.ones(2), 0.0))
    with pytest.raises(ValueError, match=r"is -0\.0*, but"):
        fast(x, -0.0)


def test_a_script_would_drop_max_norm():
    with pytest.raises(RuntimeError, match="max_norm"):
        stillrun.compile(nn.Embedding(4, 4, max_norm=1.0))


def test_a_branch_on_strides_is_refused_only_if_it_changes_the_answer():
    x = torch.randn(3, 3)
    assert torch.equal(stillrun.compile(Lambda(lambda x: x * 2 if x.is_contiguous() else x + x), x)(x.t()), 2 * x.t())
    with pytest.raises(RuntimeError, match="depends on the strides"):
        stillrun.compile(Lambda(lambda x: x * 2 if x.is_contiguous() else x), x)


@pytest.mark.parametrize(("branches", "exports"), [(False, 1), (True, 2)])
def test_size_one_gets_an_export_only_if_the_models_own_code_differs_there(branches, exports):
    def function(x):
        is_long = x.size(1) > 1
        return x * (2 if is_long and branches else 3)

    with patch.object(exporting, "export", wraps=exporting.export) as export:
        fast = stillrun.compile(Lambda(function), torch.zeros(1, 5))
    for x in map(torch.randn, [(1, 1), (4, 1), (1, 3), (2, 6)]):
        assert torch.equal(fast(x), function(x))
    assert export.call_count == exports
