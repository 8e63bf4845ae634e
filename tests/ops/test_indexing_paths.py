"""Indexing stays inside the plan."""

import pytest
import torch

import stillrun
from eager import check, define, kernels, plan_of, randn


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


READS = [
    "x[i]",
    "x[:, i]",
    "x[i, :, j]",
    "x[:, i[:, None], j]",
    "x.index_select(2, i.int())",
    "x.gather(1, i.expand(2, 3, -1))",
]
WRITES = [
    "index_add{}(0, i, y, alpha=-2)",
    "index_copy{}(0, i, y)",
    "index_put{}([i], y)",
    "index_put{}([i, j], y[:, 0], accumulate=True)",
    "scatter{}(1, i.expand(2, 3, -1), y)",
    "scatter{}(2, i.expand(2, 3, -1), 1.5)",
    "scatter_add{}(0, i.expand(4, 2, -1), y)",
]


def indexing(body):
    return define(f"def forward(x: Tensor, y: Tensor, i: Tensor, j: Tensor):\n    return {body}")


def calls_with(*positions):
    x, y = randn((6, 5, 19), (4, 5, 19))
    return [(x, y, torch.tensor(i), torch.tensor([4, 0, 1, 1])) for i in positions]


@pytest.mark.parametrize("expression", READS)
def test_reading_at_positions_from_data_is_a_kernel(expression):
    calls = calls_with([3, 0, 3, 1], [0, -1, 2, 2], [1, 1, 19, 0], [-20, 0, 0, 0], [4, 3, 2, 1])
    assert "index" in kernels(check(indexing(expression), calls, may_raise=True, debug=True).explain(*calls[0]))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("suffix", ["", "_"])
def test_writing_at_positions_from_data_is_a_kernel_that_needs_no_copy(write, suffix):
    calls = calls_with([3, 0, 3, 1], [4, 3, 2, 1])
    ran = kernels(check(indexing(f"x.{write.format(suffix)}"), calls, debug=True).explain(*calls[0]))
    assert "scatter" in ran and "copy" not in ran


@pytest.mark.parametrize("write", WRITES)
def test_a_position_out_of_range_writes_nothing(write):
    [(x, *others)] = calls_with([1, 2, 0, 19])
    before = x.clone()
    with pytest.raises(RuntimeError if "scatter" in write else IndexError, match="index 19 is out of bounds"):
        stillrun.compile(indexing(f"x.{write.format('_')}")[0])(x, *others)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    "write", ["index_put_([x], y)", "scatter_(0, x, y)", "index_copy_(0, x, y)", "scatter_(0, y, x)"]
)
def test_a_tensor_that_is_written_at_its_own_positions_raises_as_in_eager(write):
    model = define(f"def forward(x: Tensor, y: Tensor):\n    return x.{write}")
    check(model, [(torch.tensor([2, 0, 1]), torch.tensor([1, 0, 2]))], may_raise=True)
