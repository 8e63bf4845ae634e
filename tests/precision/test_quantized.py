"""Models that torchao or PT2E has quantised."""

import copy
import zipfile

import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import stillrun
from narrow import Residual, error, weighted

GROUPS = ao.PerGroup(32)
FORMS = {
    "int8 weights": (ao.Int8WeightOnlyConfig(), ("packed_gemm", "int8")),
    "int8 weights in groups": (ao.Int8WeightOnlyConfig(granularity=GROUPS), ("packed_gemm", "int8")),
    "int8 activations": (ao.Int8DynamicActivationInt8WeightConfig(), ("quantized_gemm", "int8")),
    "int8 activations with zero points": (
        ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType.ASYMMETRIC),
        ("quantized_gemm", "int8"),
    ),
    "int4 weights": (ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=GROUPS), ("packed_gemm", "int4")),
    "int4 weights, int8 activations": (
        ao.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=GROUPS),
        ("packed_gemm", "int4"),
    ),
}


def assert_runs_in_our_kernels(fast, quantized, model, x, path):
    report = fast.explain(x)
    assert error(fast(x), model(x)) <= 1.1 * error(quantized(x), model(x))
    assert not report.fallback_ops and not any(step.kernel.startswith("aten") for step in report.steps)
    fast.save(path)
    assert torch.equal(stillrun.load(path)(x), fast(x))
    with zipfile.ZipFile(path) as file:
        stored = b"".join(map(file.read, file.namelist()))
    assert b"aten::" in stored and b"torchao::" not in stored and b"quantized_decomposed::" not in stored
    assert fast.stats().weight_bytes < 0.4 * sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_torchao(form, dtype, tmp_path):
    config, kernel = FORMS[form]
    model = nn.Sequential(nn.Linear(256, 320), nn.GELU(), nn.Linear(320, 90)).to(dtype).float().eval()
    quantized, x = copy.deepcopy(model).to(dtype), torch.randn(3, 20, 256).to(dtype)
    ao.quantize_(quantized, config)
    fast = stillrun.compile(quantized, x)
    assert weighted(fast.explain(x[:2, :7])) == [kernel] * 2
    model.register_forward_pre_hook(lambda _, args: args[0].float())
    assert_runs_in_our_kernels(fast, quantized, model, x, tmp_path / "model")
    if "activations" not in form and dtype == torch.float32:
        assert error(fast(x), quantized(x)) < 1e-5  # The model's own scales give its own integers back.


def by_pt2e(model, x, dynamic=False):
    quantizer = x86.X86InductorQuantizer().set_global(
        x86.get_default_x86_inductor_quantization_config(is_dynamic=dynamic)
    )
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared)


@pytest.mark.parametrize("dynamic", [False, True])
def test_pt2e(dynamic, tmp_path):
    model = nn.Sequential(Residual(64), nn.Flatten(), nn.Linear(70 * 9, 50)).eval()
    x = torch.randn(16, 3, 12, 12)
    quantized = by_pt2e(model, x, dynamic)
    for fast in (stillrun.compile(torch.export.export(quantized, (x,))), stillrun.compile(quantized, x)):
        assert weighted(fast.explain(x)) == [("quantized_convolution", "int8")] * 4 + [("quantized_gemm", "int8")]
        assert_runs_in_our_kernels(fast, quantized, model, x, tmp_path / "model")
    assert dynamic or "uint8" in fast.explain(x).steps[1].output


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(self.layer(x).relu() * 30)


def test_a_layer_that_is_called_with_two_ranges_clips_neither():
    model, x = Twice().eval(), torch.randn(20, 64)
    fast = stillrun.compile(by_pt2e(model, x), x)
    assert weighted(fast.explain(x)) == [("quantized_gemm", "int8")] * 2 and error(fast(x), model(x)) < 0.03


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("factor", torch.tensor(5, dtype=torch.int8))

    def forward(self, x):
        return x * torch.ops.quantized_decomposed.dequantize_per_tensor(self.factor, 0.5, 1, -128, 127, torch.int8)


def test_a_quantised_scalar_keeps_its_value():
    x = torch.randn(3, 4)
    assert torch.equal(stillrun.compile(Scaled().eval(), x)(x), x * 2)
