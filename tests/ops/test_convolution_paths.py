"""Convolutions and pools run in our kernels, and their physical layout never shows."""

import pytest
import torch
from torch import nn

from eager import check, kernels, plan_of

CONVOLUTIONS = {"convolution", "depthwise", "winograd", "packed_gemm"}


def trained(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def convolutions(report):
    return [step for step in report.steps if step.kernel in CONVOLUTIONS]


SETTINGS = [
    {"kernel_size": 1},
    {"kernel_size": 3},
    {"kernel_size": 3, "padding": 1, "bias": False},
    {"kernel_size": 5, "stride": 2, "padding": 2},
    {"kernel_size": 3, "dilation": 2, "padding": 3},
    {"kernel_size": 3, "groups": 2},
    {"kernel_size": 3, "groups": 6, "padding": 1},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(
    ("layer", "shapes"), [(nn.Conv1d, [(2, 6, 23), (1, 6, 9)]), (nn.Conv2d, [(2, 6, 11, 9), (1, 6, 7, 14)])]
)
def test_a_convolution_and_its_activation_are_one_kernel(layer, shapes, settings):
    report = plan_of(nn.Sequential(layer(6, 18, **settings), nn.ReLU()), shapes[:1], shapes[1:], debug=True)
    [step] = convolutions(report)
    assert "aten::relu" in step.ops
    assert report.fallback_ops == []


def test_batch_norm_runs_inside_the_convolution():
    model = nn.Sequential(nn.Conv2d(5, 7, 3), trained(nn.BatchNorm2d(7)), nn.ReLU6(inplace=True))
    report = plan_of(model, [(1, 5, 9, 9)], [(2, 5, 4, 6)])
    [step] = convolutions(report)
    assert "aten::batch_norm" in step.ops


def test_a_filter_for_each_channel_takes_the_depthwise_kernel():
    assert "depthwise" in kernels(plan_of(nn.Conv2d(24, 24, 3, padding=1, groups=24), [(1, 24, 9, 9)], [(2, 24, 3, 5)]))


def test_wide_three_by_three_filters_take_winograd():
    assert "winograd" in kernels(plan_of(nn.Conv2d(64, 64, 3, padding=1), [(1, 64, 56, 56)], [(2, 64, 13, 9)]))


@pytest.mark.parametrize(
    "pool",
    [nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(2)],
    ids=str,
)
def test_a_pool_after_a_convolution_takes_our_kernel(pool):
    assert "pool" in kernels(plan_of(nn.Sequential(nn.Conv2d(3, 10, 3), pool), [(1, 3, 11, 12)], [(2, 3, 7, 7)]))


@pytest.mark.parametrize(
    "settings", [{"padding": "same"}, {"padding": "valid"}, {"padding": 2, "padding_mode": "reflect"}], ids=str
)
def test_named_paddings_match_eager(settings):
    check(nn.Conv1d(3, 4, 3, **settings), [(torch.randn(shape),) for shape in ((2, 3, 9), (3, 5), (0, 3, 9))])


def test_views_of_a_convolution_follow_eagers_layout():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 8, 3)

        def forward(self, x):
            y = self.conv(x).relu()
            rows = y.flatten(1)
            rows[:, ::2] *= 3
            return y + 1, rows.softmax(1), y.permute(0, 2, 3, 1), y[:, 2:5].reshape(-1)

    formats = (torch.contiguous_format, torch.channels_last, torch.contiguous_format)
    check(Model(), [(torch.randn(2, 3, 6, 7).contiguous(memory_format=layout),) for layout in formats], debug=True)


def test_a_wrong_channel_count_or_a_small_image_raises():
    shapes = ((1, 3, 6, 6), (1, 4, 6, 6), (1, 3, 2, 6), (1, 3, 6, 6))
    check(nn.Conv2d(3, 4, 3), [(torch.randn(shape),) for shape in shapes], may_raise=True)
