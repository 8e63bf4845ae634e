"""Dtypes, special values and matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semantics.case import INF, NAN, Args, Case, case, rand, thrice, tiled


@case
def dtype_changes_between_calls() -> Case:
    """Intermediates take this call's dtype, whatever the first call used."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return (x + x) * x - x

    dtypes = (torch.float32, torch.float32, torch.float64, torch.int32, torch.bfloat16)
    return Case(M(), [(rand(9, dtype=d),) for d in (*dtypes, torch.float16, torch.int64)])


@case
def zero_dim_promotes_weakly() -> Case:
    """A 0-dim operand widens the result only across categories; a 1-element one always."""

    class M(nn.Module):
        def forward(self, x: Tensor, s: Tensor) -> Tensor:
            return x * s + s

    wide = torch.float64
    calls = [
        (rand(5), rand(dtype=wide)),
        (rand(5), rand(dtype=wide)),
        (rand(5), rand(1, dtype=wide)),
        (rand(5, dtype=torch.int32), rand(dtype=wide)),
        (rand(), rand(dtype=wide)),
    ]
    return Case(M(), calls)


@case
def python_scalars() -> Case:
    """Python ints keep an integer dtype, Python floats lift it, and neither is baked in."""

    class M(nn.Module):
        def forward(self, x: Tensor, i: int, f: float) -> tuple[Tensor, Tensor, Tensor, float]:
            return x * i + 1, x * f - i, torch.add(x, x, alpha=i), i / 2 + f

    scalars = ((2, 1.0), (1, 0.5), (0, 0.0), (-3, -2.5))
    return Case(M(), [(rand(6, dtype=torch.int16), i, f) for i, f in scalars])


@case
def integer_inputs_change_dtype() -> Case:
    """Float-valued operators lift integers to float, and sums widen them to int64."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
            return x.sigmoid(), x.tanh(), x / 2, x.sum(0), x.cumsum(0)

    return Case(M(), thrice(lambda: (tiled([100, -3, 90, 0], torch.int8),)))


@case
def wide_values_keep_precision() -> Case:
    """int64 and double values and scalars are never squeezed through float32."""

    class M(nn.Module):
        def forward(self, n: Tensor, d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            big = (n + 9007199254740993).clamp(min=9007199254740995)
            return big, (d + 1.0000000001 - 1) * 1e10, d.clamp(min=1e-60) * 1e60

    tiny = [1e-12, 0.0, -1e-11]
    return Case(M(), thrice(lambda: (tiled([0, 4, 7], torch.int64), tiled(tiny, torch.float64))))


@case
def low_precision_rounds_each_step() -> Case:
    """half overflows and bfloat16 rounds between operators, fused or not."""

    class M(nn.Module):
        def forward(self, h: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
            return (h + h) * 0.25, (b + 512) - 512

    halves, coarse = [40000.0, 2.0, -50000.0], [1.0, 0.5, 7.0]
    return Case(M(), thrice(lambda: (tiled(halves, torch.half), tiled(coarse, torch.bfloat16))))


@case
def division_signs() -> Case:
    """Floor, truncation, remainder and fmod each keep their own rule for signs."""

    class M(nn.Module):
        def forward(self, a: Tensor, b: Tensor, n: int) -> tuple[list[Tensor], int, int]:
            cut = torch.div(a, b, rounding_mode="trunc")
            return [a // b, cut, a % b, a.fmod(b), a % -4], n // 3, n % 3

    tops, bottoms = [7, -7, 7, -7, 0, -6], [2, 2, -2, -2, -5, 3]
    settings = ((torch.long, 7), (torch.long, -7), (torch.int32, -1), (torch.float32, -6))
    return Case(M(), [(tiled(tops, d), tiled(bottoms, d), n) for d, n in settings])


SPECIALS = [NAN, INF, -INF, -0.0, 0.0, 1.5, -1.5]


@case
def nan_passes_through_relu_and_clamp() -> Case:
    """relu and clamp keep NaN and treat infinities as ordinary extremes."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> list[Tensor]:
            both = x.clamp(-1.0, 1.0)
            return [x.relu(), both, x.clamp(min=0.5), x.clamp(max=0.5), F.relu6(x), x.sign()]

    return Case(M(), thrice(lambda: (tiled(SPECIALS),)))


@case
def nan_wins_max() -> Case:
    """max, min and their indices pick NaN wherever it sits in the row."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> list[Tensor]:
            top, where = x.max(dim=1)
            return [top, where, x.argmin(1), x.amin(1), torch.maximum(x[0], x[1]), x.max()]

    def holed(column: int) -> Args:
        x = rand(3, 37)
        x[0, column] = x[1, 36 - column] = NAN
        x[2] = -INF
        return (x,)

    return Case(M(), [holed(column) for column in (0, 20, 36)])


@case
def zero_keeps_its_sign() -> Case:
    """Negation, adding zero and multiplying by zero follow IEEE rules for signs and NaN."""

    class M(nn.Module):
        def forward(self, x: Tensor) -> list[Tensor]:
            results = [x.neg(), x + 0.0, 0.0 - x, x * 0.0, x - x, x.relu(), x.abs()]
            return [r.reciprocal() for r in results]

    return Case(M(), thrice(lambda: (tiled(SPECIALS),)))


@case
def softmax_fully_masked_row() -> Case:
    """A fully masked row is NaN in softmax, zero in attention, and harms no other row."""

    class M(nn.Module):
        def forward(self, q: Tensor, keep: Tensor, scale: float) -> tuple[Tensor, Tensor]:
            scores = (q @ q.transpose(-1, -2) * scale).masked_fill(~keep, float("-inf"))
            return scores.softmax(-1) @ q, F.scaled_dot_product_attention(q, q, q, keep)

    causal = torch.ones(5, 5).tril().bool()
    blind = causal.clone()
    blind[2] = False
    settings = ((causal, 0.1), (blind, 0.1), (causal, 1e12), (blind, -1e6))
    return Case(M(), [(rand(1, 2, 5, 4), keep, scale) for keep, scale in settings])


@case
def matmul_sum_broadcasts() -> Case:
    """Either product, or the addend, may be the smaller term of a sum."""

    class M(nn.Module):
        def forward(self, a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> Tensor:
            return a.mm(b) + c.mm(d) + e

    def call(first: tuple[int, int], second: tuple[int, int], *addend: int) -> Args:
        (m, n), (p, q) = first, second
        return rand(m, 5), rand(5, n), rand(p, 2), rand(2, q), rand(*addend)

    calls = [
        call((3, 4), (3, 4), 3, 4),
        call((3, 4), (3, 4), 4),
        call((3, 1), (3, 4), 3, 1),
        call((3, 4), (1, 4)),
        call((1, 1), (1, 1), 2, 3, 4),
    ]
    return Case(M(), calls)


@case
def alpha_and_beta_are_kept() -> Case:
    """Scale factors and signs stay on the right term when an activation follows."""

    class M(nn.Module):
        def forward(self, a: Tensor, b: Tensor, c: Tensor, k: float) -> list[Tensor]:
            return [
                torch.addmm(c, a, b, beta=k, alpha=-1.5).relu(),
                torch.add(a.mm(b), c, alpha=k).relu(),
                torch.sub(c, a.mm(b), alpha=k).relu(),
                (a.mm(b) - c) * k,
            ]

    return Case(M(), [(rand(3, 5), rand(5, 4), rand(4), k) for k in (1.0, 0.25, -2.0, 0.0)])


@case
def beta_zero_ignores_nan() -> Case:
    """beta=0 ignores the addend and any stale result, while an explicit 0 * NaN is NaN."""

    class M(nn.Module):
        def forward(self, a: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
            return [
                torch.addmm(c, a, b, beta=0) * 2,
                torch.addmv(c[:, 0], a, b[:, 0], beta=0) * 2,
                torch.baddbmm(c[None], a[None], b[None], beta=0) * 2,
                c * 0.0 + a.mm(b),
            ]

    lefts = (rand(3, 5), torch.full((3, 5), NAN), rand(3, 5), rand(3, 5))
    fills = (NAN, 1.0, INF, NAN)
    return Case(M(), [(a, rand(5, 4), torch.full((3, 4), c)) for a, c in zip(lefts, fills, strict=True)])


@case
def matmul_operand_is_the_accumulator() -> Case:
    """A product may not accumulate into memory it reads, or that is read later."""

    class M(nn.Module):
        def forward(self, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
            h = x.tanh()
            h = h + h.mm(w)
            h += w.mm(h.t())
            skip = x * 2
            return h, (skip + x.mm(w)) * skip

    return Case(M(), [(rand(n, n) / n, rand(n, n) / n) for n in (4, 4, 70, 4)])


@case
def matmul_operand_layouts() -> Case:
    """Operands may be padded, transposed, stepped, expanded, vectors or batches."""

    class M(nn.Module):
        def forward(self, a: Tensor, b: Tensor) -> Tensor:
            return (a @ b) * 0.5 + 1

    calls = [
        (rand(3, 5), rand(5, 4)),
        (rand(3, 9)[:, 2:7], rand(4, 5).t()),
        (rand(6, 10)[::2, ::2], rand(1, 4).expand(5, 4)),
        (rand(5, 1).t(), rand(5, 7)[:, 3:4]),
        (rand(2, 1, 3, 5), rand(4, 5, 2)),
        (rand(2, 3, 5), rand(5)),
        (rand(5), rand(5)),
    ]
    return Case(M(), calls)


@case
def addmm_rejects_large_addend() -> Case:
    """addmm raises when the addend is larger than the product; a plain sum would not."""

    class M(nn.Module):
        def forward(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
            return torch.addmm(c, a, b, beta=0.5).tanh()

    return Case(M(), [(rand(1, 3), rand(3, 2), rand(rows, 2)) for rows in (1, 1, 6, 1)])


@case
def batch_norm_on_another_axis() -> Case:
    """Batch norm after a linear layer scales dimension 1, which need not be the features."""
    norm = nn.BatchNorm1d(4)
    norm.running_mean = rand(4)
    norm.running_var = rand(4).abs() + 0.5
    net = nn.Sequential(nn.Linear(3, 4), norm)
    return Case(net, [(rand(*s),) for s in ((2, 3), (2, 4, 3), (2, 4, 3), (5, 3))])
