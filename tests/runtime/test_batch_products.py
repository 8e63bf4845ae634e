"""Products of one weight with evenly spaced slices of one tensor, as an unrolled loop has them, are one step."""

import pytest
import torch
from torch import Tensor, nn

from eager import kernels, plan_of

# Three trips are too few to roll, so each loop here is unrolled.
SHAPES = [(8, 2, 6)], [(8, 5, 6)]


class Rows(nn.Module):
    """A recurrence over three rows. Each product feeds an activation, so no sum takes it as an addend."""

    def __init__(self, rows=(0, 1, 2), dtype=torch.float32):
        super().__init__()
        self.linear = nn.Linear(6, 7, dtype=dtype)
        self.rows = list(rows)

    def forward(self, xs: Tensor):
        xs = xs.to(self.linear.weight.dtype)
        h = torch.ones(xs.size(1), 7)
        for row in self.rows:
            h = h * self.linear(xs[row]).tanh()
        return h


class WritesBetween(Rows):
    def forward(self, xs: Tensor):
        h = torch.ones(xs.size(1), 7)
        for row in self.rows:
            h = h * self.linear(xs[row]).tanh()
            xs[row + 1].add_(h[:, :6])
        return h


class ReturnsProducts(Rows):
    def forward(self, xs: Tensor):
        return [self.linear(xs[row]) for row in self.rows]


class TwoWeights(Rows):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(6, 7)

    def forward(self, xs: Tensor):
        return self.linear(xs[0]).tanh() * self.other(xs[1]).tanh()


def products(model, **options):
    """The kernel of each step that multiplies."""
    report = plan_of(model, *SHAPES, debug=True, **options)
    assert "fallback" not in kernels(report)
    return [step.kernel for step in report.steps if "aten::linear" in step.ops]


@pytest.mark.parametrize("rows", [(0, 1, 2), (1, 4, 7)])
def test_evenly_spaced_rows_are_one_product(rows):
    assert len(products(Rows(rows))) == 1


@pytest.mark.parametrize(("rows", "count"), [((0, 1, 3), 2), ((2, 1, 0), 3), ((1, 1, 1), 3)])
def test_a_batch_ends_where_the_spacing_changes_or_does_not_advance(rows, count):
    assert len(products(Rows(rows))) == count


def test_no_product_moves_before_a_write_to_its_row():
    assert len(products(WritesBetween())) == 3


def test_products_that_are_returned_keep_their_own_storage():
    assert len(products(ReturnsProducts())) == 3


def test_products_of_different_weights_stay_apart():
    assert len(products(TwoWeights())) == 2


def test_products_by_blas_batch_too():
    assert products(Rows(dtype=torch.float64)) == ["blas"]
