"""Any tensor may be passed, and a different kind on each call."""

import pytest
import torch
import torch.nn.functional as F

from eager import check, randn
from semantics.case import rand


def pointwise(x):
    return (x * x + x) * 2


def moves(x):
    return torch.cat([x, x], -1).transpose(0, -1).reshape(-1).clone()


def reduces(x):
    return (x + 1).sum(-1), x.softmax(0), x.mean()


def multiplies(x):
    return x @ x.transpose(0, -1) + 1


def normalises(x):
    return F.layer_norm(x * 2, [x.size(-1)]).relu()


MODELS = [pointwise, moves, reduces, multiplies, normalises]
KINDS = {
    "dtypes": lambda: [
        rand(4, 5, dtype=dtype)
        for dtype in (torch.float64, torch.half, torch.bfloat16, torch.int64, torch.int8, torch.uint8, torch.bool)
    ],
    "ranks": lambda: randn((), (5,), (2, 3, 2), (2, 1, 2, 3, 2, 2), (2, 1, 2, 1, 2, 1, 2, 2, 2)),
    "strides": lambda: [rand(5, 4).t(), rand(8, 15)[::2, ::3], rand(21)[1:].view(4, 5), rand(9).unfold(0, 5, 1)[:4]],
    "expanded": lambda: [rand(1, 5).expand(4, 5), rand(4, 1).expand(4, 5), rand().expand(4, 5)],
    "channels last": lambda: [rand(3, 3, 3, 3).contiguous(memory_format=torch.channels_last), rand(3, 3, 3, 3)],
    "empty": lambda: randn((0,), (0, 5), (4, 0), (0, 0), (2, 0, 2)),
    "lazy bits": lambda: [z := torch.randn(4, 5, dtype=torch.complex64), z.conj(), z.imag, z.conj().imag],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", MODELS)
def test_the_kind_of_tensor_changes_between_calls(model, kind):
    usual = (torch.randn(4, 5),)
    check(model, [usual, *[(x,) for x in KINDS[kind]()], usual], may_raise=True, floor=1.0, debug=True)


def test_arguments_may_overlap_in_any_way():
    def model(a, b, c):
        before = b + c
        a.mul_(2)
        between = b * c
        c.add_(1)
        return before + between + a + b

    m, n, k = randn((4, 4), (4, 4), (4, 4))
    wide = torch.randn(6, 8)
    overlapping = [(m, m, m), (m, m.t(), n), (wide[:4, :4], wide[1:5, 2:6], wide[2:, ::2])]
    check(model, [(m, n, k), *overlapping, (m, n, k)])


def test_a_write_that_eager_rejects_is_rejected():
    def model(target, source):
        target += source
        return target * 2

    row = torch.randn(8)
    rejected = [(row[:1].expand(4), row[4:]), (row[:4], row[1:5]), (torch.ones(4).long(), row[:4]), randn((1,), (4,))]
    check(model, [randn((4,), (4,)), *rejected, randn((4,), (4,))], may_raise=True)


def test_the_default_dtype_may_change_between_calls():
    def model(n):
        return n / 2 + torch.ones(3)

    args = (torch.arange(3),)
    fast = check(model, [args])
    torch.set_default_dtype(torch.float64)
    try:
        assert fast(*args).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_more_signatures_than_the_cache_holds_stay_right():
    check(pointwise, [randn((1 + n % 300,)) for n in range(600)])


def test_shapes_that_depend_on_data_may_follow_each_other():
    def model(x):
        kept = x[x > 0] * 2
        levels = torch.unique(kept.round())
        return (kept[:, None] - levels).abs().flatten()[: int(levels.sum())] + 1

    check(model, [(torch.randn(40) + shift,) for shift in (0, 2, -20, 0)], debug=True)
