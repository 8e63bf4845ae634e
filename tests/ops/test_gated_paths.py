"""Cells, gates and experts run in our products."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stillrun
from eager import assert_agree, check, kernels, plan_of, randn


@pytest.mark.parametrize("layer", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("bias", [False, True])
def test_a_cell_is_two_products_and_one_pass(layer, bias):
    calls = [randn((batch, 11)) for batch in (3, 1)]
    ran = kernels(check(layer(11, 21, bias), calls, debug=True).explain(*calls[0]))
    assert ran == ["packed_gemm", "packed_gemm", "elementwise"]


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(9, width), nn.Linear(9, width), nn.Linear(width, 9)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("width", [2, 37, 300])
def test_a_gated_feed_forward_is_its_three_products(width):
    report = plan_of(Gated(width), [(2, 7, 9)], [(1, 9)], debug=True)
    assert len(report.steps) == 3 and "aten::mul" in report.steps[1].ops


class Experts(nn.Module):
    def __init__(self, transposed):
        super().__init__()
        self.transposed = transposed
        self.weight = nn.Parameter(torch.randn(3, 84, 20) if transposed else torch.randn(3, 20, 84))

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.weight.mT if self.transposed else self.weight, ends)


@pytest.mark.parametrize("transposed", [False, True])
def test_rows_grouped_by_expert_are_one_product(transposed):
    model, [x] = Experts(transposed), randn((17, 20))
    calls = [(x, torch.tensor(ends, dtype=torch.int32)) for ends in ([1, 9, 17], [0, 17, 17])]
    fast = check(model, calls, debug=True)
    assert kernels(fast.explain(*calls[0])) == ["grouped_gemm"]
    assert fast.stats().weight_bytes < 1.2 * model.weight.nbytes
    for ends in ([5, 3, 17], [1, 2, 18], [-1, 2, 3]):
        with pytest.raises(RuntimeError, match="offs must rise from 0 to at most 17"):
            fast(x, torch.tensor(ends, dtype=torch.int32))
    assert not fast(x, torch.tensor([1, 2, 3], dtype=torch.int32))[3:].any()


def test_a_mixture_of_experts_from_transformers_has_no_fallback():
    from transformers import MixtralConfig, MixtralModel

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=3, use_cache=False, **sizes)
    model, calls = MixtralModel(config).eval(), [(torch.randint(50, (2, 9)),) for _ in range(2)]
    fast = stillrun.compile(model, calls[0], dynamic_shapes=[None])
    assert_agree(fast, model, calls)
    report = fast.explain(*calls[0])
    assert report.fallback_ops == [] and kernels(report).count("grouped_gemm") == 2
