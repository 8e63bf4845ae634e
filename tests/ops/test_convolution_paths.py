"""Convolutions and pools run in our kernels, and their physical layout never shows."""

import pytest
import torch
from torch import nn

import stillrun
from eager import check, kernels, plan_of

CONVOLUTIONS = {"convolution", "convolution_in_parts", "depthwise", "winograd", "packed_gemm"}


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


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 4, "stride": 2, "padding": 1, "bias": False},
        {"kernel_size": 3, "stride": 3, "dilation": 2, "padding": 2, "output_padding": 2},
        {"kernel_size": 2, "stride": 4, "dilation": 2},
        {"kernel_size": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("layer", "sides"), [(nn.ConvTranspose1d, [(9,), (2,)]), (nn.ConvTranspose2d, [(7, 5), (2, 9)])]
)
def test_a_transposed_convolution_and_its_activation_are_one_kernel(layer, sides, settings):
    model = nn.Sequential(layer(6, 19, **settings), nn.ReLU())
    [step] = convolutions(plan_of(model, [(2, 6, *sides[0])], [(1, 6, *sides[1])], debug=True))
    assert step.kernel == "convolution_in_parts" and "aten::relu" in step.ops


@pytest.mark.parametrize("settings", [*SETTINGS[:-1], {"kernel_size": (1, 3, 3), "padding": (2, 1, 0)}], ids=str)
def test_a_convolution_of_volumes_and_its_activation_are_one_kernel(settings):
    model = nn.Sequential(nn.Conv3d(6, 18, **settings), trained(nn.BatchNorm3d(18)), nn.ReLU())
    [step] = convolutions(plan_of(model, [(2, 6, 7, 5, 6)], [(1, 6, 3, 4, 9)], debug=True))
    assert "aten::relu" in step.ops


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool3d(2),
        nn.MaxPool3d(3, (1, 2, 2), 1, ceil_mode=True),
        nn.AvgPool3d(3, 2, 1),
        nn.AvgPool3d((2, 1, 3), padding=(1, 0, 1), count_include_pad=False, ceil_mode=True),
        nn.AdaptiveAvgPool3d((1, 2, 3)),
    ],
    ids=str,
)
def test_volumes_are_pooled_by_our_kernel(pool):
    assert set(kernels(plan_of(pool, [(2, 5, 7, 6, 9)], [(1, 5, 3, 4, 3)], debug=True))) == {"copy", "pool"}


@pytest.mark.parametrize("dilation", [6, 12, 24])
def test_taps_in_the_padding_are_left_out(dilation):
    model = nn.Conv2d(20, 24, 3, padding=dilation, dilation=dilation)
    assert "convolution_in_parts" in kernels(plan_of(model, [(1, 20, 16, 16)], [(2, 20, 5, 40)], debug=True))


@pytest.mark.parametrize("fill", [1e6, 1e9, 1e20])
@pytest.mark.parametrize("channels", [slice(None), slice(1)])
def test_a_huge_pixel_changes_no_output_outside_its_field(fill, channels):
    model, x = nn.Conv2d(32, 32, 3, padding=1).eval(), torch.randn(1, 32, 30, 31)
    x[0, channels, 13, 13] = x[0, channels, 29, 30] = fill
    fast = stillrun.compile(model)
    assert "winograd" in kernels(fast.explain(x))
    expected = model(x).detach()
    ordinary = expected.abs().amax(1, keepdim=True).expand_as(expected) < 10
    torch.testing.assert_close(fast(x)[ordinary], expected[ordinary], rtol=0, atol=1e-3)


@pytest.mark.parametrize("packed", [False, True])
def test_winograd_can_be_turned_off_and_stays_so_in_a_file(packed, tmp_path):
    x = torch.randn(1, 64, 30, 30)
    check(nn.Conv2d(64, 64, 3), [(x,)], winograd=False).save(tmp_path / "model", packed=packed)
    assert "convolution" in kernels(stillrun.load(tmp_path / "model").explain(x))
    assert "winograd" in kernels(stillrun.load(tmp_path / "model", winograd=True).explain(x))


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
