"""Norms, resizing and rearranging run in our kernels, on planar images and after a convolution alike."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stillrun
from eager import Lambda, assert_agree, check, define, kernels, randn

LAYERS = [
    (lambda: nn.GroupNorm(2, 12), "group_moments"),
    (lambda: nn.GroupNorm(12, 12, affine=False), "group_moments"),
    (lambda: nn.InstanceNorm2d(12, affine=True), "group_moments"),
    (lambda: nn.Upsample(scale_factor=2), "resample"),
    (lambda: nn.Upsample((7, 31), mode="nearest-exact"), "resample"),
    (lambda: nn.Upsample(scale_factor=1.7, mode="bilinear"), "resample"),
    (lambda: nn.Upsample((5, 40), mode="bilinear", align_corners=True), "resample"),
    (lambda: nn.Upsample(scale_factor=(0.6, 2.5), mode="bicubic"), "resample"),
    (lambda: nn.AdaptiveAvgPool2d((3, 5)), "resample"),
    (lambda: nn.ReflectionPad2d((1, 3, 0, 2)), "index"),
    (lambda: nn.ReplicationPad2d((9, 0, 2, 2)), "index"),
    (lambda: nn.CircularPad2d(2), "index"),
    (lambda: Lambda(lambda x: x.flip(1, 3)), "index"),
    (lambda: Lambda(lambda x: x.roll((-3, 20), (2, 3))), "copy"),
    (lambda: Lambda(lambda x: x.repeat(2, 1, 1, 3, 2)), "copy"),
    (lambda: nn.PixelShuffle(2), "copy"),
    (lambda: nn.PixelUnshuffle(2), "copy"),
]


@pytest.mark.parametrize(("make", "kernel"), LAYERS)
@pytest.mark.parametrize("after_convolution", [False, True])
def test_a_layer_takes_its_kernel(make, kernel, after_convolution):
    model = nn.Sequential(*[nn.Conv2d(12, 12, 1)] * after_convolution, make()).eval()
    for weight in model.parameters():
        nn.init.normal_(weight)
    for x in (torch.randn(2, 12, 10, 14), torch.randn(1, 12, 4, 18).to(memory_format=torch.channels_last)):
        fast = stillrun.compile(torch.export.export(model, (x,)), debug=True)
        assert_agree(fast, model, [(x,), (x + 1,)])
        ran = kernels(fast.explain(x))
        assert kernel in ran and not {"aten", "fallback"} & set(ran)


def test_a_group_norm_keeps_a_small_spread_around_a_large_mean():
    [x] = randn((1, 4, 300, 300))
    x += 1000
    expected = F.group_norm(x.double(), 2).float()
    torch.testing.assert_close(stillrun.compile(nn.GroupNorm(2, 4).eval())(x), expected, rtol=0, atol=2e-4)


def test_a_group_norm_and_its_activation_write_once():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 1, 1)).eval()
    ran = kernels(stillrun.compile(model).explain(torch.randn(1, 3, 9, 9)))
    assert ran == ["convolution", "group_moments", "elementwise", "convolution"]


@pytest.mark.parametrize(
    "expression",
    [
        "F.pad(x.half(), [1, 1], value=-1e9)",
        "x.half().fill_(1e5)",
        "torch.native_group_norm(x, None, None, 1, 4, 6, 2, 1e-5)[0]",
    ],
)
def test_odd_arguments_mean_what_they_do_in_eager(expression):
    check(define(f"def forward(x: Tensor):\n    return {expression}"), [randn((2, 4, 3))], may_raise=True)
