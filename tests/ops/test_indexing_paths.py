"""Indexing at positions that follow from shapes stays inside the plan."""

import pytest
import torch

from eager import check, define, plan_of, randn


@pytest.mark.parametrize(
    "expression",
    [
        "x[torch.arange(x.size(0))[:, None], torch.arange(x.size(1) - 1)[None, :]]",
        "x[:, torch.arange(x.size(1)).flip(0)]",
        "x.t()[torch.arange(x.size(1)) % 2 == 0]",
        "x.index_select(1, torch.arange(0, x.size(1), 2))",
        "x.gather(1, torch.ones(x.size(0), 2, dtype=torch.long))",
    ],
)
def test_known_positions_need_no_fallback(expression):
    model = define(f"def forward(x: Tensor):\n    x = x + 1\n    return {expression} * 2")
    assert plan_of(model, [(3, 5)], [(2, 8)], debug=True).fallback_ops == []


def test_a_known_position_out_of_range_raises():
    model = define("def forward(x: Tensor):\n    return x[torch.arange(4)]")
    check(model, [randn((rows, 2)) for rows in (5, 3, 5)], may_raise=True)


def test_positions_from_the_caller_are_read_on_each_call():
    model = define("def forward(x: Tensor, rows: Tensor):\n    return x[rows]")
    check(model, [(torch.randn(4, 2), torch.tensor(rows)) for rows in ([0, 1], [3, 2], [9, 0])], may_raise=True)
