"""What decomposing a program drops: its guards, and which results share storage."""

import io

import pytest
import torch
from torch import nn

import stillrun
from eager import Lambda, assert_agree, randn


def in_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ x.T


@pytest.mark.parametrize("part", [in_autocast, lambda x: torch.vmap(torch.dot)(x, x)], ids=["autocast", "vmap"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_guards_survive(part, is_loaded):
    def parity(x):
        return part(x) + 1 if x.size(0) % 2 == 0 else part(x) - 1

    program = torch.export.export(Lambda(parity), randn((4, 3)), dynamic_shapes=[({0: torch.export.Dim.AUTO},)])
    file = io.BytesIO()
    torch.export.save(program, file)
    fast = stillrun.load(io.BytesIO(file.getvalue())) if is_loaded else stillrun.compile(program)
    assert_agree(fast, parity, [randn((6, 3))])
    with pytest.raises(ValueError, match="size 5 in dimension 0"):
        fast(*randn((5, 3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.add_(1),
        lambda x, y: (x.add_(1)[1:].t(), x.unbind()[1], x + 1),
        lambda x, y: (x[0].mul_(2), x),
        lambda x, y: (x.copy_(y + 1), y.neg_()),
        lambda x, y: (total := x + y, x.copy_(total)),
    ],
)
def test_a_result_shares_storage_with_the_argument_that_it_views(function):
    program = torch.export.export(Lambda(function), randn((2, 3), (2, 3))).run_decompositions()
    assert_agree(stillrun.compile(program), function, [randn((2, 3), (2, 3)) for _ in range(2)])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_returned_buffer_is_shared_only_if_it_was_written_in_place(in_place):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total = self.total.add_(x) if in_place else self.total + x
            return self.total

    program = torch.export.export(Total(), randn((3,))).run_decompositions()
    assert_agree(stillrun.compile(program), Total(), [randn((3,)), randn((3,))])
