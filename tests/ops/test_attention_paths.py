"""Attention, as one operator or spelled out."""

import math

import pytest
import torch
import torch.nn.functional as F

from eager import check, kernels, plan_of, randn

HEADS = [(2, 3, 11, 14)] * 3, [(1, 2, 5, 8), (1, 2, 19, 8), (1, 2, 19, 8)]


def plain(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)


@pytest.mark.parametrize("model", [plain, causal])
def test_attention_is_one_kernel(model):
    assert kernels(plan_of(model, *HEADS, debug=True)) == ["attention"]


@pytest.mark.parametrize("shape", [(11, 11), (2, 1, 1, 11), (2, 3, 11, 11)])
@pytest.mark.parametrize("boolean", [False, True])
def test_masks_broadcast(shape, boolean):
    def model(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    calls = [(*randn(*HEADS[0]), torch.rand(shape) > 0.4 if boolean else torch.randn(shape)) for _ in range(2)]
    assert "attention" in kernels(check(model, calls).explain(*calls[0]))


def test_heads_are_split_and_merged_without_copies():
    def model(x):
        q, k, v = x.view(x.size(0), x.size(1), 3, 4, -1).permute(2, 0, 3, 1, 4).unbind(0)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    assert kernels(plan_of(model, [(2, 7, 96)], [(1, 3, 24)])) == ["attention"]


def test_groups_of_heads_share_their_keys():
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    assert "attention" in kernels(plan_of(model, [(1, 6, 5, 8), (1, 2, 9, 8), (1, 2, 9, 8)], HEADS[0]))


def test_spelled_out_attention_is_two_products_and_one_pass_at_most():
    def model(q, k, v, hidden):
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        return scores.masked_fill(hidden, float("-inf")).softmax(-1) @ v

    calls = [(*randn(*[(2, 3, n, 14)] * 3), torch.ones(n, n).triu(1).bool()) for n in (11, 4, 11)]
    report = check(model, calls, debug=True).explain(*calls[0])
    assert len(report.steps) <= 3
    assert set(kernels(report)) <= {"attention", "gemm", "blas", "elementwise"}
