"""State, randomness, errors and size."""

import torch
from torch import Tensor, nn

from semantics.case import Case, case, rand, thrice, tiled
from stillrun._compat import torchscript as jit


@case
def counter_buffer() -> Case:
    """A buffer changed in place starts from its saved value and is never folded."""

    class M(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("count", torch.tensor(10))

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            before = self.count * 2
            self.count.add_(1)
            return x * before + self.count, self.count

    return Case(M(), thrice(lambda: (rand(3),)))


@case
def attribute_keeps_intermediate() -> Case:
    """A temporary stored on the module is still intact on the next call."""

    class M(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("last", torch.zeros(6))
            self.seen = 0

        def forward(self, x: Tensor) -> tuple[Tensor, int]:
            now = x * 2
            change = (now + 1).tanh() - self.last
            self.last = now
            self.seen += 1
            return change * 3, self.seen

    return Case(M(), [(rand(6),) for _ in range(5)])


@case
def random_is_not_folded() -> Case:
    """A draw whose arguments are all constants is made again on each call."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x + torch.rand(5) + torch.randperm(5) + torch.empty(5).normal_()

    return Case(M(), thrice(lambda: (torch.zeros(5),)))


@case
def error_then_good_call() -> Case:
    """An operator that fails mid-run, even on the first call, leaves the instance usable."""

    class M(nn.Module):
        def forward(self, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
            early = (x * 2).tanh()
            return early, (early + 1).mm(w).relu() * 2

    sizes = ((2, 9), (2, 4), (2, 4), (50, 9), (2, 4), (50, 4))
    return Case(M(), [(rand(rows, 4), rand(k, 3)) for rows, k in sizes])


@case
def integer_division_by_zero() -> Case:
    """An integer zero divisor raises an ordinary error and the next call works."""

    class M(nn.Module):
        def forward(self, a: Tensor, b: Tensor) -> Tensor:
            return (a + 1) // b + a % b

    divisors = ([3, -2], [3, -2], [3, 0], [5, 1])
    return Case(M(), [(rand(67, dtype=torch.long), tiled(d, torch.long)) for d in divisors])


@case
def embedding_index_out_of_range() -> Case:
    """Embedding raises for too-large and for negative indices, then recovers."""
    net = nn.Sequential(nn.Embedding(6, 4), nn.Tanh())
    ids = ([0, 5, 2], [1, 6, 2], [1, 1, 1], [3, -1, 0], [4, 0, 5])
    return Case(net, [(torch.tensor(i),) for i in ids])


@case
def embedding_bag_edges() -> Case:
    """Empty bags give zeros rather than old sums, and a bad index raises."""

    class M(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bag = nn.EmbeddingBag(6, 8, mode="sum")

        def forward(self, ids: Tensor, starts: Tensor) -> Tensor:
            return self.bag(ids, starts) * 2

    bags = [
        ([0, 1, 2, 3], [0, 1, 2]),
        ([5, 4, 3, 2], [0, 0, 4]),
        ([], [0, 0, 0]),
        ([0, 6, 2, 3], [0, 1, 2]),
        ([1, 1, 2, 3, 4], [0, 1, 2, 3]),
    ]
    return Case(M(), [(torch.tensor(i, dtype=torch.long), torch.tensor(s)) for i, s in bags])


Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Thirty = tuple[(Tensor,) * 30]  # TorchScript only unpacks tuples of known length


def five(x: Tensor) -> Five:
    return x + 1, x + 2, x + 3, x + 4, x + 5


def thirty(x: Tensor) -> Thirty:
    return (*five(x), *five(x + 5), *five(x + 10), *five(x + 15), *five(x + 20), *five(x + 25))


@case
def cat_of_300_inputs() -> Case:
    """One operator may take more inputs than fit in a byte, some of them repeated."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            a, b, c = thirty(x), thirty(x * 2), thirty(x * 3)
            d, e, f = thirty(x * 4), thirty(x * 5), thirty(x * 6)
            g, h, i = thirty(x * 7), thirty(x * 8), thirty(x * 9)
            return torch.cat([*a, *b, *c, *d, *e, *f, *g, *h, *i, *a], dim=1).neg()

    return Case(M(), [(rand(*s),) for s in ((2, 1), (2, 1), (3, 5), (2, 0))])


def forked_half(x: Tensor, w: Tensor) -> Tensor:
    return (x.mm(w) + 1).tanh()


@case
def fork_and_wait() -> Case:
    """A forked task's arguments stay alive until the wait, and its errors surface there."""

    class M(nn.Module):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            first = jit.fork(forked_half, x * 0.1, w)
            second = jit.fork(forked_half, x * -0.2, w)
            meanwhile = ((x + 1).sigmoid() * 3).tanh()
            return jit.wait(second) - jit.wait(first) + meanwhile

    sizes = ((4, 4), (4, 4), (60, 4), (4, 3), (4, 4))
    return Case(M(), [(rand(rows, 4), rand(k, 4)) for rows, k in sizes])
