"""A call that its rule declines gives eager's answer, and `explain` says what stood in the way."""

import pytest
from torch import nn

from eager import check, define, randn


def reasons(model, *shapes):
    arguments = randn(*shapes)
    report = check(model, [arguments]).explain(*arguments)
    return [step.reason for step in report.steps if step.reason]


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("torch.conv2d(x, x * 2)", "the weight is not a constant"),
        ("torch.softmax(x.double(), 1)", "a tensor is not float32"),
        ("torch.softmax(x[:0], 1)", "a tensor has no elements"),
        ("x.long() @ x.long()", "a tensor is neither float32 nor float64"),
        ("torch.cat([x, x.double()])", "the tensors differ in dtype"),
        ("x.max(1)[1]", "the model reads the indices"),
        ("torch.linalg.vector_norm(x, 1)", "the order of the norm is not given as 2"),
        ("x[x > 0]", "the shape of its result depends on the data"),
        ("torch.dropout(x, 0.5, True)", "it drops elements at random, as in training mode"),
        ("torch.atan2(x, x.transpose(2, 3))", "it runs in ATen, and an operand is not contiguous"),
        ("F.scaled_dot_product_attention(x, x, x, None, 0.5)", "dropout_p is not 0"),
        ("F.linear(x, x[0, 0, 0])", "the weight is not a matrix"),
        (
            "torch.batch_norm(x, None, None, x[0, :, 0, 0], x[0, :, 0, 1].exp(), False, 0.1, 1e-5, False)",
            "its statistics, weight and bias are not all constants",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:stillrun. the model is in training mode")
def test_an_operator_names_its_obstacle(expression, reason):
    assert reasons(define(f"def forward(x: Tensor):\n    return {expression}"), (2, 3, 4, 4)) == [reason]


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (nn.ZeroPad2d(-1), "some padding is negative"),
        (nn.ConvTranspose2d(3, 3, 2, groups=3), "it is transposed, and has three dimensions or groups"),
        (nn.AvgPool2d(2, divisor_override=3), "it has a divisor_override"),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True), "it has padding, ceil_mode and count_include_pad"),
        (nn.BatchNorm2d(3, track_running_stats=False), "it uses the batch's own statistics, as in training mode"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_a_module_names_the_option_that_has_no_kernel(module, reason):
    assert reasons(module, (2, 3, 4, 4)) == [reason]
