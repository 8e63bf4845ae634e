"""Shapes, strides, control flow and containers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semantics.case import Case, case, rand


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.LayerNorm(16), nn.Linear(16, 3))


@case
def batch_grows_and_shrinks() -> Case:
    """A plan made for one batch size serves larger and smaller ones."""
    return Case(mlp(), [(rand(n, 8),) for n in (2, 2, 300, 1, 301, 7, 2)])


@case
def batch_goes_to_zero() -> Case:
    """An empty batch works as the first call and between ordinary ones."""
    return Case(mlp(), [(rand(n, 8),) for n in (0, 5, 0, 0, 9)])


@case
def rank_changes() -> Case:
    """Rank and negative dimensions are resolved per call, even at equal element count."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> tuple[Tensor, int]:
            y = (x * 2).softmax(-1).squeeze()
            return y.transpose(0, -1) + y.sum(-1).mean(), y.dim()

    shapes = ((3, 4), (3, 4), (4, 3), (12,), (2, 1, 6), (), (1, 2, 3, 1, 2), (3, 4))
    return Case(M(), [(rand(*s),) for s in shapes])


@case
def strided_inputs() -> Case:
    """Transposed, stepped and offset inputs are read by their own strides."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x.relu() + x.sigmoid() * x.tanh() + F.layer_norm(x, [6])

    xs = [rand(6, 6), rand(6, 6).t(), rand(12, 18)[::2, ::3], rand(37)[1:].view(6, 6)]
    return Case(M(), [(x,) for x in (*xs, rand(8, 9)[2:, 3:], rand(6, 6))])


@case
def channels_last_inputs() -> Case:
    """The memory format may change between calls without changing the values."""
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24, 2))
    plain, last = torch.contiguous_format, torch.channels_last
    formats = (plain, last, plain, last, last)
    return Case(net, [(rand(2, 3, 4, 6).contiguous(memory_format=f),) for f in formats])


@case
def intermediate_layout_follows_input() -> Case:
    """A pointwise result takes this call's layout, which decides if a view is legal."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return (x * 2).t().view(-1) + 1

    xs = (rand(4, 3).t(), rand(4, 3).t(), rand(3, 4), rand(5, 2).t())
    return Case(M(), [(x,) for x in xs])


@case
def mask_decides_size() -> Case:
    """nonzero and masks size their results by value, at a fixed input shape."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            keep = x > 0
            picked = x.masked_select(keep) * 2
            return keep.nonzero() + 1, picked + x[keep], picked.sum()

    return Case(M(), [(rand(6, 7) + shift,) for shift in (-4, 0, 50, -50, 0)])


@case
def item_decides_size() -> Case:
    """A number read out of a tensor is read again on each call."""

    class M(nn.Module):
        def forward(self, x: Tensor, count: Tensor) -> Tensor:
            n = int(count.item())
            return (x[:n] * 2).repeat(2) + torch.arange(2 * n) * float(x.max())

    return Case(M(), [(rand(64), torch.tensor(n)) for n in (2, 2, 64, 0, 5)])


@case
def branch_aliases_or_allocates() -> Case:
    """An If result may be an input, an outer temporary or a new tensor, call by call."""

    class M(nn.Module):
        def forward(self, x: Tensor, pick: int) -> tuple[Tensor, Tensor]:
            outer = x * 2
            if pick == 0:
                y = x
            elif pick == 1:
                y = outer
            else:
                y = outer.tanh()
            return y, (x + 3).sigmoid() * y

    return Case(M(), [(rand(5), pick) for pick in (2, 1, 0, 1, 2, 0)])


@case
def value_read_only_in_branch() -> Case:
    """A tensor whose last reader is inside a nested block stays alive until then."""

    class M(nn.Module):
        def forward(self, x: Tensor, trips: int) -> Tensor:
            early = x * 7
            y = ((x + 1).tanh() * 2).sigmoid() - x
            for i in range(trips):
                if i % 2 == 1:
                    y = y * 0.5 + early
            return y * 3

    return Case(M(), [(rand(4, 4), n) for n in (0, 1, 2, 4, 2)])


@case
def loop_zero_trips() -> Case:
    """A loop that never runs returns its initial tensor itself."""

    class M(nn.Module):
        def forward(self, x: Tensor, trips: int) -> Tensor:
            for _ in range(trips):
                x = (x * 0.5 + 1).tanh()
            return x

    return Case(M(), [(rand(6), n) for n in (0, 3, 0, 1, -2, 5)])


@case
def loop_writes_alternate_buffers() -> Case:
    """Equal-looking scratch tensors stay separate when a loop swaps and writes them."""

    class M(nn.Module):
        def forward(self, rows: Tensor) -> Tensor:
            front, back = torch.zeros_like(rows[0]), torch.zeros_like(rows[0])
            for row in rows.unbind(0):
                front.add_(row)
                front, back = back, front
            return front * 2 - back

    return Case(M(), [(rand(n, 4),) for n in (2, 3, 1, 6)])


@case
def loop_collects_each_step() -> Case:
    """Tensors saved from different trips of a loop are different tensors."""

    class M(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.cell = nn.Linear(4, 4)

        def forward(self, xs: Tensor) -> Tensor:
            h = torch.zeros_like(xs[0])
            steps: list[Tensor] = []
            for t in range(xs.size(0)):
                h = (self.cell(h) + xs[t]).tanh()
                steps.append(h)
            return torch.stack(steps)

    return Case(M(), [(rand(t, 2, 4),) for t in (1, 3, 12, 2)])


@case
def nested_containers_in_and_out() -> Case:
    """Tensors inside returned lists and tuples outlive the call and keep their aliases."""

    class M(nn.Module):
        def forward(
            self, xs: list[Tensor], pair: tuple[Tensor, int]
        ) -> tuple[list[Tensor], tuple[Tensor, list[Tensor]], int]:
            bias, gain = pair
            scaled = [x * gain + bias for x in xs]
            return scaled, (bias * 2, [bias, bias.tanh()]), len(xs)

    return Case(M(), [([rand(3) for _ in range(n)], (rand(3), n + 1)) for n in (2, 0, 5, 1)])


@case
def optional_in_and_out() -> Case:
    """An optional may be None on one call and a tensor on the next, both ways."""

    class M(nn.Module):
        def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
            extra: Tensor | None = None
            if bias is not None:
                extra = bias * 2
            return F.linear(x, w, bias).relu(), extra

    biases = (None, rand(3), None, rand(3))
    return Case(M(), [(rand(2, 4), rand(3, 4), b) for b in biases])


@case
def list_mutation() -> Case:
    """List literals start afresh each call, and edits show through every name."""

    class M(nn.Module):
        def forward(self, x: Tensor, n: int) -> tuple[Tensor, Tensor, list[int]]:
            parts = [x + 1, x * 2]
            before = torch.cat(parts)
            other = parts
            other[0] = x.neg()
            other.insert(1, parts.pop() + 5)
            parts[1].mul_(3)
            sizes = [1, 2]
            sizes.append(n)
            return before, torch.cat(parts), sizes

    return Case(M(), [(rand(3), n) for n in (4, 5, 6)])
