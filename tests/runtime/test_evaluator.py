"""Signed, scaled sums of products become BLAS calls that accumulate in their destination."""

import pytest
import torch

from benchmarks.workloads import build
from eager import check, define, kernels, plan_of, randn


def squares(count):
    return [(6, 6)] * count, [(19, 19)] * count


def destinations(report):
    return [step.output for step in report.steps if step.kernel == "blas"]


def test_product_sum_is_three_blas_calls_on_one_destination_and_one_elementwise_pass():
    model, args = build("product_sum_b4")
    report = check(model, [args, args], linear="blas").explain(*args)
    assert sorted(kernels(report)) == ["blas", "blas", "blas", "elementwise"]
    assert len(set(destinations(report))) == 1


@pytest.mark.parametrize(
    "expression",
    [
        "a @ b + c @ d",
        "a @ b - c @ d",
        "2.0 * (a @ b) - (c @ d) * 0.25",
        "-(a @ b) + (c @ d) / 4.0",
        "torch.add(a.mm(b), c.mm(d), alpha=-3)",
        "torch.addmm(a.mm(b), c, d, beta=0.5, alpha=2.0)",
        "F.linear(a, b) - F.linear(c, d)",
        "(a @ b - c.t() @ d) * 3.0",
    ],
)
def test_signs_and_scales_cost_no_pass_of_their_own(expression):
    scripted, eager = define(f"def forward(a, b, c, d):\n    return {expression}")
    report = plan_of((scripted, eager), *squares(4), linear="blas")
    assert kernels(report) == ["blas", "blas"]
    assert len(set(destinations(report))) == 1


def test_batched_products_accumulate():
    def model(a, b, c, d):
        return torch.bmm(a, b) - 0.5 * torch.matmul(c, d)

    report = plan_of(model, [(3, 4, 5), (3, 5, 6), (3, 4, 2), (3, 2, 6)], [(2, 7, 7)] * 4, linear="blas")
    assert kernels(report) == ["blas", "blas"]
    assert len(set(destinations(report))) == 1


def compound(operator):
    return define(f"def forward(a, b, c, d):\n    y = a @ b\n    y {operator} c @ d\n    return y")


@pytest.mark.parametrize("operator", ["+=", "-="])
def test_adding_a_product_in_place_needs_no_temporary(operator):
    report = plan_of(compound(operator), *squares(4), linear="blas")
    assert kernels(report) == ["blas", "blas"]
    assert len(set(destinations(report))) == 1
    assert report.arena_bytes == 0


@pytest.mark.parametrize("operator", ["*=", "/="])
def test_scaling_by_a_product_takes_a_temporary_from_the_arena(operator):
    calls = [tuple(torch.rand(n, n) + 0.5 for _ in range(4)) for n in (6, 19, 6)]
    report = check(compound(operator), calls, linear="blas").explain(*calls[0])
    assert kernels(report) == ["blas", "blas", "elementwise"]
    assert len(set(destinations(report))) == 2
    assert report.arena_bytes >= 6 * 6 * 4


@pytest.mark.parametrize("operator", ["+=", "-=", "*=", "/="])
def test_a_product_updates_an_argument(operator):
    model = define(f"def forward(y, a, b):\n    y {operator} a @ b\n    return y")
    calls = [tuple(torch.rand(n, n) + 0.5 for _ in range(3)) for n in (6, 19, 6)]
    assert kernels(check(model, calls, linear="blas").explain(*calls[0])).count("blas") == 1


def test_an_inner_sum_of_products_has_its_own_destination():
    def model(a, b, c, d):
        return (a @ b + c @ d) @ a - b @ c

    report = plan_of(model, *squares(4), linear="blas")
    assert kernels(report) == ["blas"] * 4
    assert len(set(destinations(report))) == 2


@pytest.mark.parametrize("linear", ["auto", "blas"])
@pytest.mark.parametrize("update", ["y += y @ w", "y -= w @ y", "y += y @ y.t()", "y = y + y @ w"])
def test_the_destination_may_be_an_operand(update, linear):
    model = define(f"def forward(x, w):\n    y = x @ w\n    {update}\n    return y")
    assert plan_of(model, *squares(2), linear=linear).fallback_ops == []


@pytest.mark.parametrize("linear", ["auto", "blas"])
def test_an_updated_argument_may_be_passed_as_an_operand_too(linear):
    def model(y, a, b):
        y += a @ b
        return y

    y, a, b = randn((40, 40), (40, 40), (40, 40))
    check(model, [(y, a, b), (a, a, b), (b, b.t(), b), (y, a, b)], linear=linear)


def test_a_product_that_is_read_again_keeps_its_value():
    def model(a, b, c, d):
        first = a @ b
        return first + c @ d, first.tanh()

    assert kernels(plan_of(model, *squares(4), linear="blas")).count("blas") == 2


def test_a_term_may_broadcast_or_promote():
    def model(a, b, c, d):
        return a @ b + c @ d

    a, b, c, d = randn((5, 3), (3, 4), (1, 3), (3, 4))
    check(model, [(a, b, c, d), (c, d, a, b), (a, b, a.double(), d.double()), (a, b, c, d)], linear="blas")


def test_products_of_doubles_go_to_blas_and_their_sum_to_aten():
    def model(a, b):
        return a @ b - b @ a

    args = tuple(x.double() for x in randn((7, 7), (7, 7)))
    assert kernels(check(model, [args, args]).explain(*args)) == ["blas", "blas", "aten"]


@pytest.mark.parametrize("linear", ["auto", "blas"])
def test_a_product_over_nothing_is_zero(linear):
    def model(a, b, c):
        return (a @ b + c).tanh()

    check(model, [randn((3, k), (k, 4), (4,)) for k in (5, 0, 5)], linear=linear, debug=True)
