"""Lifetimes, aliases and writes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semantics.case import Case, case, rand, thrice


@case
def output_aliases_input() -> Case:
    """A returned input, or a view of it, shares the caller's storage."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            return x, x.t(), x[1:, ::2], x.tanh()

    return Case(M(), thrice(lambda: (rand(3, 4),)))


@case
def output_aliases_weight() -> Case:
    """A returned weight, or a view of it, is the same storage on every call."""

    class M(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight = nn.Parameter(rand(4, 4))

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self.weight, self.weight[: x.size(0)], x @ self.weight

    return Case(M(), [(rand(n, 4),) for n in (2, 3, 1)])


@case
def outputs_alias_each_other() -> Case:
    """Outputs made from one tensor share storage within a call, never across calls."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            y = x.sigmoid() * 2
            return y, y, y.reshape(-1)

    return Case(M(), thrice(lambda: (rand(3, 4),)))


@case
def neutral_op_returns_fresh_tensor() -> Case:
    """Arithmetic that changes no value, a clone and a one-item cat still copy."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            return x * 1.0, x - 0.0, x.clone(), torch.cat([x])

    return Case(M(), thrice(lambda: (rand(2, 3),)))


@case
def constant_output_is_fresh() -> Case:
    """An output whose values depend on no input is still a new tensor on each call."""

    class M(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.start = nn.Parameter(rand(4))

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return x.neg(), torch.zeros(x.size(0)), self.start * 2

    return Case(M(), thrice(lambda: (rand(4),)))


@case
def shared_producer_is_not_clobbered() -> Case:
    """An activation may not overwrite a result that another operator still reads."""

    class M(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv = nn.Conv1d(2, 3, 3)
            self.fc = nn.Linear(4, 4)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            c = self.conv(x)
            h = self.fc(c)
            return F.hardtanh(c, -0.1, 0.1) - c, h.relu() + h

    return Case(M(), thrice(lambda: (rand(2, 2, 6),)))


@case
def inplace_on_input() -> Case:
    """Writes to arguments reach the caller, even when no output depends on them."""

    class M(nn.Module):
        def forward(self, x: Tensor, log: Tensor) -> Tensor:
            log[1].add_(x)
            return x.mul_(2).relu_()

    log = torch.zeros(2, 5)
    return Case(M(), thrice(lambda: (rand(5), log)))


@case
def reads_do_not_cross_a_write() -> Case:
    """Copies and pointwise results taken before a write keep the old values."""

    class M(nn.Module):
        def forward(self, x: Tensor, saved: Tensor) -> Tensor:
            before = x * 2
            snapshot = x.clone()
            saved[:] = x
            x.neg_()
            return before + (x * 2).relu() + snapshot

    return Case(M(), thrice(lambda: (rand(2, 9), rand(2, 9))))


@case
def eval_dropout_aliases() -> Case:
    """Dropout in eval mode hands back its argument, so later writes reach the caller."""

    class M(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.drop = nn.Dropout(0.3)

        def forward(self, x: Tensor) -> Tensor:
            y = self.drop(x)
            y.clamp_(min=0.5)
            return y * 2

    return Case(M(), thrice(lambda: (rand(8),)))


@case
def reshape_sometimes_aliases() -> Case:
    """A write through reshape reaches the input exactly when no copy was needed."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            flat = x.reshape(-1)
            flat.add_(10)
            return flat + x.sum()

    xs = [rand(3, 4), rand(4, 3).t(), rand(3, 4), rand(3, 8)[:, ::2], rand(3, 8)[:, :4]]
    return Case(M(), [(x,) for x in xs])


@case
def to_sometimes_aliases() -> Case:
    """to() copies or not by this call's dtype, and an earlier input is never reused."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            y = (x + 1).to(torch.float32)
            z = x.to(torch.float32)
            return (z * 2 + 1).tanh() * y + z

    dtypes = (torch.float64, torch.float32, torch.int64, torch.float32, torch.float64)
    return Case(M(), [(rand(6, dtype=d),) for d in dtypes])


@case
def same_tensor_twice() -> Case:
    """A write to one argument is seen through another that shares its storage."""

    class M(nn.Module):
        def forward(self, a: Tensor, b: Tensor) -> Tensor:
            early = b * 2
            a.add_(1)
            return early - b * 2 + a

    both, base = rand(4), rand(6)
    apart = [(rand(4), rand(4)), (rand(4), rand(4))]
    return Case(M(), [*apart, (both, both), (base[:4], base[2:]), (rand(4), rand(4))])


@case
def inplace_changes_shape() -> Case:
    """In-place changes of shape apply to this call's tensors and do not pile up."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            y = x * 2
            y.t_().unsqueeze_(0)
            x.unsqueeze_(0)
            return y + 1

    return Case(M(), [(rand(*s),) for s in ((2, 3), (2, 3), (3, 2), (3, 3), (3, 3))])
