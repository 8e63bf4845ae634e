"""Attention, as one operator or spelled out."""

import math

import pytest
import torch
import torch.nn.functional as F

import stillrun
from eager import check, define, kernels, plan_of, randn
from stillrun._compat import torchscript as jit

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


FILLS = [
    "scores.masked_fill(hidden, float('-inf'))",
    "scores.masked_fill(hidden, -1e4)",
    "scores.masked_fill(hidden, 0.5)",
    "torch.where(hidden, -1e9, scores)",
    "torch.where(~hidden, scores, -3.4e38)",
]


def with_fill(fill):
    return define(
        "def forward(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor):\n"
        "    scores = q @ k.transpose(-2, -1) / 4\n"
        f"    return {fill}.softmax(-1) @ v"
    )


def hidden_keys(kind, length):
    """Each has a query that sees nothing."""
    distance = torch.arange(length)[:, None] - torch.arange(length)
    hidden = {"causal": distance < 0, "sliding": distance.abs() > 40, "padding": distance[:1].repeat(length, 1) < -70}[
        kind
    ]
    hidden[length // 2] = True
    return hidden


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("kind", ["causal", "sliding", "padding"])
def test_spelled_out_attention_with_a_fill_is_one_kernel(fill, kind):
    calls = [(*randn(*[(1, 2, n, 14)] * 3), hidden_keys(kind, n)) for n in (700, 11, 150)]
    steps = check(with_fill(fill), calls, debug=True).explain(*calls[0]).steps
    assert steps[-1].kernel == "attention" and len(steps) == 1 + ("~" in fill)


def test_attention_with_a_fill_takes_memory_linear_in_the_length():
    fast = stillrun.compile(with_fill(FILLS[0])[0])
    short, long = (
        fast.explain(*randn(*[(1, 1, n, 16)] * 3), hidden_keys("causal", n)).arena_bytes for n in (600, 6000)
    )
    assert long <= 10 * short


@pytest.mark.parametrize("boolean", [False, True])
def test_keys_that_a_mask_hides_are_not_read(boolean):
    q, k, v = randn(*[(1, 2, 600, 16)] * 3)
    seen = (torch.arange(600) < 200)[None]
    mask = seen if boolean else torch.zeros(1, 600).masked_fill(~seen, torch.finfo().min)
    expected = F.scaled_dot_product_attention(q, k, v, mask)
    v[:, :, 256:] = math.nan
    fast = stillrun.compile(jit.trace(lambda *inputs: F.scaled_dot_product_attention(*inputs), (q, k, k, mask)))
    torch.testing.assert_close(fast(q, k, v, mask), expected)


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


def test_a_rotary_embedding_is_one_pass_in_two_halves():
    def model(x, cos, sin):
        first, second = x.transpose(1, 2).chunk(2, -1)
        return x.transpose(1, 2) * cos + torch.cat([-second, first], -1) * sin

    report = plan_of(model, [(2, 7, 3, 12), (7, 12), (7, 12)], [(1, 1, 2, 5), (1, 5), (1, 5)], debug=True)
    assert kernels(report) == ["elementwise"] * 2 and all(step.output.endswith("6]") for step in report.steps)


@pytest.mark.parametrize("queries", [1, 70])
def test_keys_that_are_picked_from_a_pool_are_read_where_they_lie(queries):
    def model(q, k, v, rows):
        return F.scaled_dot_product_attention(q, k[rows], v[rows])

    tensors = randn((3, 2, queries, 16), (5, 2, 50, 16), (5, 2, 50, 16))
    calls = [(*tensors, torch.tensor(rows)) for rows in ([4, 0, 4], [1, 5, 0], [-1, -5, 2], [-6, 0, 0])]
    assert kernels(check(model, calls, may_raise=True, debug=True).explain(*calls[0])) == ["attention"]
