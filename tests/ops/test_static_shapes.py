"""An operator with no kernel stays inside the plan if its results' shapes follow from its inputs' shapes."""

import pytest
import torch

from eager import check, define, kernels, plan_of


def model(expression):
    return define(f"def forward(x: Tensor):\n    x = x.atan()\n    return {expression}")


@pytest.mark.parametrize(
    "expression",
    [
        "x.topk(2)[0] * x.topk(2, sorted=True)[1]",
        "x.t().sort(0, descending=True)[1] + 1",
        "torch.einsum('ij,kj->ik', [x, x * 2]).relu()",
        "torch.cat([x, x.double()]).triu() * 2",
        "x[:, torch.arange(x.size(1)) > 1] + 1",
        "torch.fft.rfft(x).abs()",
    ],
)
def test_it_needs_no_rule(expression):
    report = plan_of(model(expression), [(3, 5)], [(2, 8)], debug=True)
    assert report.fallback_ops == [] and kernels(report).count("aten") > 1


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("x[x > 0]", "index"),
        ("x[0].repeat_interleave((x[0] > 0).long() + 1)", "repeat_interleave"),
        ("F.one_hot((x * 3).long().abs())", "one_hot"),
        ("torch.where(x > 0)[0]", "where"),
    ],
)
def test_a_shape_that_depends_on_data_cuts(expression, name):
    calls = [(torch.randn(3, 5) * scale,) for scale in (0, 1, 0.3)]
    assert check(model(expression), calls).explain(*calls[0]).fallback_ops == [f"aten::{name}"]


def test_a_result_that_may_be_its_input_cuts():
    assert plan_of(model("torch.einsum('ij->ji', [x])"), [(3, 5)], [(2, 8)]).fallback_ops == ["aten::einsum"]


def test_an_error_in_the_data_is_raised_and_the_model_goes_on():
    function = define("def forward(x: Tensor, i: Tensor):\n    return x.take(i) + 1")
    check(function, [(torch.randn(4), torch.tensor([i])) for i in (1, 4, 2)], may_raise=True)
