"""Modules in bfloat16 and float16."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import stillrun
from narrow import MODELS, error, mlp, precisions

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def in_half(model, x, dtype):
    """With the float32 answer for the same rounded weights and input."""
    half, x = copy.deepcopy(model).to(dtype), x.to(dtype) if x.is_floating_point() else x
    return half, x, copy.deepcopy(half).float()(x.float() if x.is_floating_point() else x)


@HALVES
@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_runs_in_our_kernels_and_is_no_further_from_float32_than_eager(name, exported, dtype):
    make, batch = MODELS[name]
    model, x, exact = in_half(make(), batch(5), dtype)
    fast = stillrun.compile(torch.export.export(model, (x,)) if exported else model, debug=True)
    got, eager, report = fast(x), model(x), fast.explain(x)
    assert (got.dtype, got.stride()) == (eager.dtype, eager.stride()) and error(got, exact) <= 1.1 * error(eager, exact)
    assert set(precisions(report)) == {str(dtype).removeprefix("torch.")}
    assert not report.fallback_ops and not any(step.kernel.startswith("aten") for step in report.steps)
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), got) and stillrun.check(fast, model, [x]).is_tolerable


@HALVES
def test_a_library_s_language_model_rounds_only_its_result(dtype):
    config = transformers.LlamaConfig(
        vocab_size=99, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, use_cache=False
    )
    model, x, exact = in_half(transformers.LlamaForCausalLM(config).eval(), torch.randint(99, (2, 11)), dtype)
    fast = stillrun.compile(model, x)
    assert error(fast(x).logits, exact.logits) <= 1.1 * error(model(x).logits, exact.logits)
    report = fast.explain(x)
    rounding = [step for step in report.steps if "float16[" in step.output and step.kernel != "quantize"]
    assert rounding == report.steps[-1:] and not report.fallback_ops


@HALVES
def test_it_holds_its_weights_once_and_takes_a_precision(dtype, tmp_path):
    model, x, exact = in_half(mlp(), torch.randn(5, 300), dtype)
    own_bytes = sum(weight.nbytes for weight in model.parameters())
    for precision, share, limit in [(None, 1.15, 0.005), ("int8", 0.65, 0.04), ("int4", 0.45, 0.15)]:
        fast = stillrun.compile(model, x, precision=precision, calibration=[x] if precision else None)
        assert fast(x).dtype == dtype and error(fast(x), exact) < limit
        fast.save(tmp_path / "model", packed=True)
        loaded = stillrun.load(tmp_path / "model")
        packed_bytes = loaded.stats().weight_bytes
        assert packed_bytes < share * own_bytes and torch.equal(loaded(x), fast(x))
        # A call adds a sum of four bytes for each group of integers, and without VNNI a group has only 32.
        assert fast.stats().weight_bytes - packed_bytes <= (0.08 * own_bytes if precision else 0)


class Writes(nn.Module):
    """Whatever is written through any alias must reach the next reader, though an unrounded copy is at hand."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("cache", torch.zeros(4, 8))

    def forward(self, x, steps: int):
        a, b, c = self.layer(x), self.layer(x + 1), self.layer(x + 2)
        a[1].zero_()
        b[:, :3] *= 3
        wide = c.float()
        wide += 5
        alias = c.view(-1)
        c.tanh_()
        self.cache += a
        x.mul_(2)
        for _ in range(steps):
            b += self.layer(b).tanh()
        return (
            a + 1,
            b + 1,
            alias * 2,
            wide,
            self.cache * 2,
            x + 1,
            torch.nan_to_num(a / 0).sign(),
            a.sum(dtype=torch.float32),
        )


@HALVES
@pytest.mark.parametrize("steps", [1, 6])
def test_writes_and_aliases_work_as_in_eager(dtype, steps):
    model = Writes().to(dtype).eval()
    fast = stillrun.compile(model, debug=True)
    for _ in range(2):
        x = torch.randn(4, 8).to(dtype)
        y = x.clone()
        torch.testing.assert_close(fast(x, steps), model(y, steps), atol=0.15, rtol=0.03)
        assert torch.equal(x, y)


def test_mixed_dtypes_are_refused_as_in_eager():
    with pytest.raises(RuntimeError, match="same dtype"):
        stillrun.compile(mlp().bfloat16())(torch.randn(2, 300))


class Rounds(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x.to(torch.bfloat16).float(), self.weight)


def test_a_float32_model_that_rounds_on_purpose_still_does():
    model, x = Rounds(64, 16).eval(), torch.randn(5, 64)
    assert error(stillrun.compile(model)(x), model(x)) < 1e-6


class Mixed(Rounds):
    def __init__(self):
        super().__init__(64, 16)
        self.narrow = nn.Linear(64, 16).bfloat16()

    def forward(self, x):
        return nn.functional.linear(x - x.to(torch.bfloat16).float(), self.weight), self.narrow(x.to(torch.bfloat16))


def test_so_does_one_with_layers_of_both_kinds():
    model, x = Mixed().eval(), torch.randn(5, 64)
    (fine, coarse), expected = stillrun.compile(model)(x), model(x)
    assert error(fine, expected[0]) < 1e-5 and error(coarse, expected[1]) < 0.01


class Compares(nn.Linear):
    def forward(self, x):
        y = nn.functional.linear(x, self.weight)
        return y >= y.topk(1).values, y == y.sort().values[:, :1], y == y.max(1, True).values, y == y.amax(1, True)


@HALVES
def test_a_value_still_equals_itself_after_a_selection(dtype):
    model, x = Compares(32, 32).to(dtype).eval(), torch.randn(40, 32).to(dtype)
    assert all(found.any(1).all() for found in stillrun.compile(model, x)(x))


@pytest.mark.skipif(torch.cpu._is_amx_tile_supported(), reason="AMX is faster still")
def test_a_convolution_in_bfloat16_takes_winograds_method_where_that_is_quicker():
    model, x = nn.Conv2d(64, 64, 3, padding=1).eval(), torch.randn(1, 64, 40, 40)
    for allows in (True, False):
        fast = stillrun.compile(model, (x,), precision="bfloat16", winograd=allows)
        assert any("winograd" in step.kernel for step in fast.explain(x).steps) == allows
        assert error(fast(x), model(x)) < 0.005
