"""What the planner fuses, folds and leaves out, as `explain` shows it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from eager import check, kernels, plan_of, randn


def test_a_chain_of_pointwise_operators_is_one_pass():
    def model(x, y):
        return torch.where(x > 0, (x * y + 1).tanh(), y.abs().sqrt()).clamp(-0.5, 0.5)

    report = plan_of(model, [(7, 33), (7, 33)], [(3, 5), (3, 5)])
    assert kernels(report) == ["elementwise"]
    assert {"aten::where", "aten::mul", "aten::tanh", "aten::clamp"} <= set(report.steps[0].ops)
    assert report.steps[0].output.startswith("result")


@pytest.mark.parametrize("other", [(33,), (7, 1), (1, 1), (), (2, 1, 33), (2, 1, 1, 1, 1, 7, 1)])
def test_operands_broadcast_inside_the_pass(other):
    def model(x, y):
        return (x * y + y).sigmoid()

    assert kernels(plan_of(model, [(7, 33), other], [other, (7, 33)])) == ["elementwise"]


@pytest.mark.parametrize("length", [1, 3, 7, 8, 9, 15, 16, 17, 63, 65, 255, 257, 1025, 70001])
def test_vector_tails_of_any_length_are_exact(length):
    def model(x):
        return (x * 2 - 1).relu()

    x = torch.randn(length)
    assert torch.equal(check(model, [(x,)], debug=True)(x), model(x))


def test_writes_to_an_intermediate_fuse_like_pure_operators():
    def model(x):
        y = x * 2
        y += 1
        return y.relu_().mul_(x)

    assert kernels(plan_of(model, [(4, 9)], [(17,)])) == ["elementwise"]


def test_a_residual_and_its_layer_norm_are_one_pass():
    def model(x, y, gain, bias):
        return F.layer_norm(x + y, [x.size(-1)], gain, bias)

    report = plan_of(model, [(5, 37), (5, 37), (37,), (37,)], [(2, 3, 8), (8,), (8,), (8,)])
    assert kernels(report) == ["elementwise"]


def test_views_are_not_steps():
    def model(x):
        return x.view(2, -1, 4).transpose(0, 1)[1:, :, ::2].unsqueeze(0).expand(3, -1, -1, -1).select(2, 1) + 1

    assert kernels(plan_of(model, [(6, 4)], [(10, 4)])) == ["elementwise"]


def test_a_model_of_views_alone_has_no_steps():
    def model(x):
        return x.t()[1:].unsqueeze(1), x.chunk(2, 0)[1]

    assert kernels(plan_of(model, [(6, 4)], [(2, 3)])) == []


def test_work_on_constants_and_shapes_is_folded():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(8, 8))

        def forward(self, x):
            table = (self.weight @ self.weight).cumsum(0).sin()
            return x * table[: x.size(0)] + torch.arange(x.size(1)).float().cos()

    report = plan_of(Model(), [(3, 8)], [(5, 8)])
    assert kernels(report) == ["elementwise"]
    assert not {"aten::sin", "aten::cos"} & set(report.steps[0].ops)


def test_a_branch_on_a_size_is_decided_in_the_plan():
    def model(x):
        return x.tanh() + 1 if x.size(0) > 2 else x.sigmoid() - 1

    assert [step.ops for step in plan_of(model, [(3, 4)], [(2, 4)]).steps] == [["aten::tanh", "aten::add"]]


@pytest.mark.parametrize(
    ("activation", "name"),
    [(nn.ReLU(), "relu"), (nn.GELU(), "gelu"), (nn.Tanh(), "tanh"), (nn.Sigmoid(), "sigmoid"), (nn.SiLU(), "silu")],
)
def test_bias_and_activation_run_inside_the_product(activation, name):
    report = plan_of(nn.Sequential(nn.Linear(37, 19), activation), [(3, 37)], [(2, 8, 37)])
    assert [(step.kernel, step.ops) for step in report.steps] == [("packed_gemm", ["aten::linear", f"aten::{name}"])]


def test_a_residual_runs_inside_the_product():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(21, 21)

        def forward(self, x):
            return (self.linear(x) + x).relu()

    assert kernels(plan_of(Model(), [(3, 21)], [(13, 21)])) == ["packed_gemm"]


def test_the_blas_option_sends_constant_weights_to_blas_too():
    report = plan_of(nn.Sequential(nn.Linear(37, 19), nn.ReLU(), nn.Linear(19, 5)), [(3, 37)], [(8, 37)], linear="blas")
    assert kernels(report).count("blas") == 2
    assert set(kernels(report)) <= {"blas", "elementwise", "copy"}


@pytest.mark.parametrize("dim", [0, 1])
def test_producers_write_straight_into_a_cat(dim):
    def model(x, y, dim: int):
        return torch.cat([x.tanh(), (x + y).relu(), y * 2], dim)

    calls = [(*randn(shape, shape), dim) for shape in ((3, 20), (5, 7), (3, 20))]
    report = check(model, calls, debug=True).explain(*calls[0])
    assert set(kernels(report)) == {"elementwise"}
    assert all(step.output.startswith("result") for step in report.steps)


def test_products_write_straight_into_a_cat():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.head = nn.Linear(9, 5), nn.Linear(9, 18), nn.Linear(23, 2)

        def forward(self, x):
            return self.head(torch.cat([self.left(x).relu(), self.right(x)], 1))

    assert set(kernels(plan_of(Model(), [(3, 9)], [(1, 9)], debug=True))) == {"packed_gemm"}


def test_a_part_of_a_cat_that_is_also_returned_has_its_own_storage():
    def model(x):
        part = x.tanh()
        return torch.cat([part, part, x]), part

    assert plan_of(model, [(3, 4)], [(2, 5)]).fallback_ops == []


def test_the_arena_does_not_grow_with_depth():
    def arena_bytes(depth):
        layers = [layer for _ in range(depth) for layer in (nn.Linear(64, 64), nn.Tanh())]
        return plan_of(nn.Sequential(*layers), [(4, 64)], [(2, 64)]).arena_bytes

    assert 0 < arena_bytes(16) == arena_bytes(4)


def test_an_operator_without_a_rule_is_named_as_a_fallback():
    def model(x):
        return torch.linalg.matrix_exp(x * 0.1) + 1

    report = plan_of(model, [(4, 4)], [(3, 3)])
    assert report.fallback_ops == ["aten::linalg_matrix_exp"]
    assert "fallback" in kernels(report)


def test_equal_pointwise_work_is_done_once():
    def model(x, w):
        return (x.exp() @ w) * (x.exp() @ w.t())

    report = plan_of(model, [(3, 7), (7, 7)], [(5, 4), (4, 4)], debug=True)
    assert sum("aten::exp" in step.ops for step in report.steps) == 1


def test_equal_work_on_either_side_of_a_write_is_done_twice():
    def model(x, w):
        before = x.exp() @ w
        x.add_(1)
        return before * (x.exp() @ w)

    report = plan_of(model, [(3, 7), (7, 7)], [(5, 4), (4, 4)], debug=True)
    assert sum("aten::exp" in step.ops for step in report.steps) == 2
