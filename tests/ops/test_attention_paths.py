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


def with_added_mask(q, k, v, mask):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)) + mask).softmax(-1) @ v


@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_spelled_out_attention_with_an_added_mask_is_one_kernel(batch):
    calls = [randn(*[(*batch, 3, n, 14)] * 3, (*batch, 1, rows, n)) for n, rows in ((11, 11), (5, 1), (11, 11))]
    calls[0][3][..., 4, :] = -math.inf  # softmax gives NaN here, where scaled_dot_product_attention gives zeros
    assert kernels(check(with_added_mask, calls, debug=True).explain(*calls[0])) == ["attention"]
    assert "attention" not in kernels(check(with_added_mask, calls, linear="blas").explain(*calls[0]))


def test_spelled_out_attention_takes_memory_linear_in_the_length():
    short, long = (plan_of(with_added_mask, [*[(1, 2, n, 16)] * 3, (n,)]).arena_bytes for n in (100, 1000))
    assert long <= 10 * short
