"""A recording misses nothing that Python reads, and serves other sizes wherever Python read none."""

import copy
import ctypes
import math
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import stillrun
from accelerated import Calls, assert_same, pair_of, recordings
from narrow import error, mlp
from stillrun._compat import torchscript as jit

SHAPES = [(3, 5), (1, 4), (6, 7), (2, 9), (3, 5), (4, 4)]


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


FOR_ALL_SIZES = {
    "view": lambda x: x.view(x.shape[0], 1, x.size(-1)).expand(-1, x.numel() // 2, -1),
    "arithmetic": lambda x: x * x.shape[1] ** -0.5 + (x.shape[0] % 3 - 7 // x.shape[1]) / 2 + abs(-x.shape[0]),
    "rounding": lambda x: (
        x[:, : math.ceil(x.shape[1] / 2)].sum() + math.floor(x.shape[0] * 0.7) + round(x.shape[1] / 3)
    ),
    "sizes": lambda x: (x.shape, x.numel(), torch.zeros(x.shape[::-1]), x.new_ones((*x.shape, 2))),
    "isinstance": lambda x: x + (isinstance(x.shape[0], int) and isinstance(x.shape[0] / 2, float)),
    "whole slice": lambda x: (x[:5], x[:, :5], x[:, -5:], x[..., None, ::2], x[-1], x[:, x.shape[1] // 2]),
    "indices": lambda x: (x[[0, 0]], x[:, [1, 2]], x[x > 0], x[x[:, 0].argmax()], x[torch.tensor([0]), None, 1:]),
    "assignment": lambda x: [
        assigned(x, *pair)
        for pair in [(0, 1), ((..., slice(1, 3)), x[:, :1]), (x > 0, 0), (0, x[None, None, 0]), ((slice(None), [1]), 2)]
    ],
    "tensor": lambda x: (torch.tensor([x.shape[0], 2]), x.new_tensor(x.shape), torch.tensor([[x.sum(), 1.5]])),
    "constant": lambda x: torch.tensor([1.0, 2.0]).add_(x.sum()),
    "contiguous": lambda x: (x.t().contiguous().view(-1), x.contiguous().t().reshape(-1), x.data + 1),
    "item": lambda x: (x * x.max().item(), x[:, : (x[0] > 0).sum().item()]),
    "data's size": lambda x: torch.arange((x > 0).nonzero().shape[0]),
    "functionals": lambda x: (F.pad(x, (1, x.shape[0])), F.interpolate(x[None], scale_factor=2), F.normalize(x)),
    "unflatten": lambda x: x.flatten().unflatten(0, x.shape[::-1]) ** 2,
    "einsum": lambda x: torch.einsum("ij,kj->ik", x, x) + torch.eye(x.shape[0]),
    "deepcopy": lambda x: copy.deepcopy({"x": x, "n": x.shape[0]}),
    "autocast": lambda x: torch.autocast("cpu")(lambda: x @ x.t())().float().round(),
}

ON_A_GUARD = {
    "branch": lambda x: x + 1 if x.shape[0] > 2 else x - 1,
    "branch on data": lambda x: x + 1 if x.sum() > 0 else x - 1,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "len": lambda x: x * len(x),
    "range": lambda x: sum(x[i] for i in range(x.shape[0])),
    "iteration": lambda x: torch.stack([row.flip(0) for row in x]),
    "split": lambda x: x.split(2, 1)[-1],
    "key": lambda x: x * {1: 2, 3: 4}.get(x.shape[0], 5) + len(f"{x.shape[1] * 2}"),
    "math": lambda x: x * math.sqrt(x.shape[1]) + float(np.log(x.shape[0])) + int(np.prod(x.shape)),
    "type": lambda x: x + 1 if type(x.shape[0]) is int else x,
    "squeeze": lambda x: x.squeeze().sum(-1),
    "squeeze on data": lambda x: (x[:, 0] > 0).nonzero().squeeze(),
    "tolist": lambda x: x * sum((x[:, 0] > 0).long().tolist()),
    "long list": lambda x: x * len((x.repeat(9, 1) > 0).tolist()),
    "int": lambda x: x * int(x.abs().max()),
    "equal": lambda x: x * torch.equal(x, x.abs()) * torch.allclose(x, x),
    "strides": lambda x: x * x.t().is_contiguous() + x.stride(0),
    "legacy constructor": lambda x: x + torch.LongTensor([x.shape[0]]),
    "vmap": lambda x: torch.vmap(lambda row: row.view(1, -1) * row.shape[0])(x),
    "inference mode": lambda x: torch.inference_mode(False)(lambda: x.flatten())(),
    "odd index": lambda x: (x[True], x[np.array([0])]),
}


@pytest.mark.parametrize("case", FOR_ALL_SIZES)
def test_one_graph_serves_all_sizes(case):
    function = FOR_ALL_SIZES[case]
    pair = pair_of(Calls(lambda _, x: function(x)))
    with recordings() as made:
        for shape in SHAPES:
            assert_same(pair, torch.randn(shape))
    assert len(made) == 1


@pytest.mark.parametrize("case", ON_A_GUARD)
def test_what_python_reads_is_guarded(case):
    function = ON_A_GUARD[case]
    pair, inputs = pair_of(Calls(lambda _, x: function(x))), [torch.randn(shape) for shape in SHAPES]
    for x in inputs:
        assert_same(pair, x)
    with recordings() as made:
        for x in inputs:
            assert_same(pair, x)
    assert not made


def rows_of(x: torch.Tensor) -> int:
    return x.size(0)


def test_a_scripted_function_that_reads_a_size():
    script = jit.script(rows_of)
    pair = pair_of(Calls(lambda _, x: x * script(x)))
    for shape in SHAPES:
        assert_same(pair, torch.randn(shape))


def caught(x):
    try:
        return torch.linalg.cholesky(x)
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * float(np.asarray(x).sum()), "numpy"),
        (lambda x: x * ctypes.c_float.from_address(x.data_ptr()).value, "data_ptr"),
        (lambda x: torch.from_dlpack(x + 1), "dlpack|other means"),
        (lambda x: x * len(str(x)), "prints a tensor"),
        (lambda x: nn.Parameter(x + 1, requires_grad=False) * 2, "other means"),
        (lambda x: torch.compile(torch.sin, backend="eager")(x), "torch.compile"),
        (lambda x: caught(-x.abs()), "catches an operator's error"),
    ],
)
def test_what_cannot_be_followed_runs_in_eager(function, reason):
    pair = pair_of(Calls(lambda _, x: function(x)), strict=False)
    with pytest.warns(UserWarning, match=reason), recordings() as made:
        for x in torch.randn(4, 3, 3):
            assert_same(pair, x)
    assert len(made) == 1


def test_an_error_that_the_model_would_catch_and_its_own_gradients():
    def force(_, x):
        with torch.enable_grad():
            return torch.autograd.grad((y := x.clone().requires_grad_()).square().sum(), y)[0]

    for function, reason in [(lambda _, x: caught(x), "graph has failed"), (force, "cannot be recorded")]:
        pair = pair_of(Calls(function), strict=False)
        with pytest.warns(UserWarning, match=reason), recordings() as made:
            for x in (torch.eye(3), -torch.eye(3), torch.eye(3)):
                assert_same(pair, x)
        assert len(made) <= 2


def test_too_many_paths_end_in_eager():
    pair = pair_of(Calls(lambda _, x: sum(x for _ in range(int(x[0])))), strict=False)
    with pytest.warns(UserWarning, match="depends on the values"), recordings() as made:
        for count in range(1, 30):
            assert_same(pair, torch.full([2], count))
    assert len(made) == 8 and not stillrun.status(pair[0]).graphs


def test_a_refusal_ends_with_its_cause():
    fast, _ = pair = pair_of(
        Calls(lambda self, x: x * (x.numpy().sum() if self.debug else 2), debug=True), strict=False
    )
    with pytest.warns(UserWarning, match="numpy"):
        assert_same(pair, torch.ones(3))
    for model in pair:
        model.debug = False
    assert_same(pair, torch.ones(3))
    assert stillrun.status(fast).graphs


def test_the_layers_of_torch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, nn.LayerNorm(8)).eval()
    nn.init.normal_(encoder.norm.bias)
    pairs = pair_of(encoder), pair_of(nn.LSTM(8, 4, 2, batch_first=True).eval())
    with recordings() as made:
        for rows, steps in SHAPES:
            x, padding = torch.randn(rows, steps, 8), torch.arange(steps) >= torch.arange(rows)[:, None] + 2
            assert_same(pairs[0], x, src_key_padding_mask=padding)
            assert_same(pairs[1], x)
    assert len(made) == 2


def test_weights_that_torchao_has_quantised():
    quantize_(model := mlp(), Int8WeightOnlyConfig())
    fast, _ = pair_of(model)
    for rows in (3, 1, 20):
        assert error(fast(x := torch.randn(rows, 300)), model(x)) < 0.02
    assert [graph.model.stats().precision for graph in stillrun.status(fast).graphs] == ["int8"]


def test_a_wrong_graph_is_not_used(monkeypatch):
    from stillrun._fx.spellings import OUTER, aten

    monkeypatch.setitem(OUTER, aten.tanh.default, (aten.sin.default, {}))
    pair = pair_of(Calls(lambda _, x: x.tanh()), strict=False)
    with pytest.warns(UserWarning, match="its graph differs from eager"):
        assert_same(pair, torch.randn(9))


def test_other_threads_see_nothing_of_a_recording():
    inside, may_go_on, seen = threading.Event(), threading.Event(), []

    def pause(self, x):
        inside.set()
        may_go_on.wait(30)
        return x * self.gain

    fast, other = stillrun.accelerate(Calls(pause, gain=2), strict=True), Calls(lambda _, x: type(x.shape[0]))
    (thread := threading.Thread(target=torch.no_grad()(lambda: seen.append(fast(torch.ones(1)))))).start()
    inside.wait(30)
    fast.gain = 3
    assert other(torch.ones(1)) is int and not torch.compiler.is_compiling()
    may_go_on.set()
    thread.join()
    assert fast.gain == 3 and fast(torch.ones(1)) == 3 and "__getattribute__" not in vars(nn.Module)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.training = nn.Linear(4, 4).eval(), nn.Linear(4, 4).eval(), False

    def forward(self, x):
        return self.left(x) * self.right(x)

    def encode(self, x):
        return self._half(x).tanh()

    def _half(self, x):
        return self.left(x)


def test_a_part_that_another_method_calls_runs_on_a_graph():
    (fast, model), x = pair_of(Towers()), torch.randn(3, 4)
    torch.testing.assert_close((fast.encode(x), fast(x)), (model.encode(x), model(x)))
    assert sorted(graph.module for graph in stillrun.status(fast).graphs) == ["Linear", "Towers"]
    assert "forward" not in vars(fast.right) and "forward" not in vars(stillrun.restore(fast).left)


def test_the_size_of_a_window_may_vary():
    pair = pair_of(Calls(lambda _, x, y: x.unfold(0, y.shape[0], 2).sum(1)))
    with recordings() as made:
        for size in (3, 5, 4):
            assert_same(pair, torch.randn(20), torch.randn(size))
    assert len(made) == 1


@pytest.mark.parametrize("function", [torch.fft.hfft, torch.fft.hfft2, lambda z: torch.linalg.vecdot(z, z)])
def test_an_operator_may_conjugate_lazily_within(function):
    fast = stillrun.accelerate(Calls(lambda _, z: function(z)).eval(), strict=True)
    for shape in [(5, 6), (3, 4)]:
        z = torch.randn(shape, dtype=torch.complex64)
        torch.testing.assert_close(fast(z), function(z))


def test_a_slice_that_is_written_keeps_its_gaps_in_the_check():
    def function(x):
        return x.reshape(-1), x.mul_(2)

    fast, whole = stillrun.accelerate(Calls(lambda _, x: function(x)).eval(), strict=True), torch.randn(4, 9)
    for _ in range(2):
        torch.testing.assert_close(fast(whole.clone()[:, :5]), function(whole.clone()[:, :5]))
