"""Random tensor expressions, as source text. Each may be invalid: the generator keeps those that eager accepts.

Sizes appear as `x.size(d)` wherever possible, so that a program also runs on other shapes.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

# Past what a fusion may fold into a factor, at the ends of float32 and beyond them.
EXTREME_SCALARS = ("1e-25", "-1e-25", "1e-15", "1e-38", "1e-44", "1e-60", "1e25", "3e38", "1e39", "2147483648", "-0.0")


class Draw(Protocol):
    """What an expression is drawn from."""

    def choice(self, *options: object) -> object: ...
    def tensor(self, fits: Callable[[Tensor], bool] = ...) -> tuple[str, Tensor]: ...
    def parameter(self, *sizes: int, positive: bool = False) -> str: ...
    def scalar(self) -> str: ...


def broadcasts(a: Tensor, b: Tensor) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(reversed(a.shape), reversed(b.shape), strict=False))


def floating(*ranks: int) -> Callable[[Tensor], bool]:
    return lambda x: x.is_floating_point() and x.dim() in ranks


def axis(draw: Draw, x: Tensor) -> int:
    return draw.choice(-1, *range(-x.dim(), x.dim()))


def partner(draw: Draw, x: Tensor) -> str:
    """An operand that broadcasts with `x`."""
    if x.dim() and draw.choice(True, False, False, False, False):
        return draw.parameter(x.size(-1))
    return draw.tensor(lambda y: broadcasts(x, y))[0]


def activation(draw: Draw, x: str) -> str:
    form = draw.choice(
        "{}.relu()", "{}.tanh()", "{}.sigmoid()", "F.gelu({})", "F.gelu({}, approximate='tanh')",
        "torch._C._nn.silu({})", "torch._C._nn.hardtanh({}, 0.0, 6.0)", "torch._C._nn.leaky_relu({}, 0.1)",
        "{}.clamp(-1.0, 2.0)", "{}", "{}",
    )  # fmt: skip
    return form.format(x)


def unary(draw: Draw) -> str:
    a, _ = draw.tensor()
    form = draw.choice(
        "{}.neg()", "{}.abs()", "{}.sin()", "{}.tanh().exp()", "({}.abs() + 1).log()", "({}.abs() + 1).rsqrt()",
        "{}.erf()", "{}.pow(2)", "{}.floor()", "{}.sign()", "{}.clone()", "{}.clamp(min=0)", "torch.zeros_like({})",
        "torch.full_like({}, 2)", "{}.logical_not()", "{}.flip([-1])", "{}.cumsum(0)", "{}.tril()",
    )  # fmt: skip
    return draw.choice(form.format(a), activation(draw, a))


def binary(draw: Draw) -> str:
    a, x = draw.tensor()
    b, s = partner(draw, x), draw.scalar()
    return draw.choice(
        f"{a} + {b}", f"{b} + {a}", f"{a} - {b}", f"{a} * {b}", f"{a} / ({b}.abs() + 1)", f"{a} * {s}", f"{a} + {s}",
        f"{s} - {a}", f"{a} / 4", f"torch.add({a}, {b}, alpha={s})", f"torch.maximum({a}, {b})", f"{a} > {b}",
        f"{a} <= 0.3", f"torch.where({a} > 0.1, {a}, {b})", f"{a}.masked_fill({b} < 0.2, {s})", f"{a} * {s} + {b}",
    )  # fmt: skip


def cast(draw: Draw) -> str:
    a, _ = draw.tensor()
    dtype = draw.choice("float32", "float32", "float64", "int64", "int32", "bool")
    return draw.choice(f"{a}.to(torch.{dtype})", f"{a}.to(torch.{dtype})", f"{a}.type_as({draw.tensor()[0]})")


def view(draw: Draw) -> str:
    a, x = draw.tensor(lambda x: x.dim() > 0)
    d, e = axis(draw, x), axis(draw, x)
    return draw.choice(
        f"{a}.transpose({d}, {e})", f"{a}.transpose(0, -1)", f"{a}.select({d}, {draw.choice(0, 1, -1)})",
        f"{a}.unsqueeze({d})", f"{a}.squeeze({d})", f"{a}[1:]", f"{a}[..., ::2]", f"{a}[..., :-1]", f"{a}[:1]",
        f"{a}.narrow({d}, 0, 1)", f"{a}.reshape(-1)", f"{a}.view(-1)", f"{a}.reshape({a}.size(-1), -1)",
        f"{a}.flatten(1)", f"{a}.view({a}.size(0), -1)", f"{a}.contiguous()", f"{a}.chunk(2, {d})[-1]",
        f"{a}.unbind({d})[0]", f"{a}.expand_as({draw.tensor(lambda y: broadcasts(x, y))[0]})", f"{a}.detach()",
        f"{a}.permute(0, 2, 3, 1)" if x.dim() == 4 else f"{a}.diagonal()", f"torch.dropout({a}, 0.5, False)", a,
    )  # fmt: skip


def product(draw: Draw) -> str:
    a, x = draw.tensor(floating(1, 2, 3, 4))
    depth, width = x.size(-1), draw.choice(x.size(-1), x.size(-1), 1, 5, 17)
    b, _ = draw.tensor(lambda y: y.dtype == x.dtype and y.dim() > 1 and y.size(-1) == depth)
    s = draw.scalar()

    def term() -> str:
        return draw.choice(
            lambda: f"torch._C._nn.linear({a}, {draw.parameter(width, depth)}, {draw.parameter(width)})",
            lambda: f"({a} @ {draw.parameter(depth, width)})",
        )()

    def square() -> str:
        return draw.parameter(depth, depth)

    whole = draw.choice(
        term,
        term,
        lambda: f"({term()} {draw.choice('+', '-', '*')} {s} * {term()})",
        lambda: f"({term()} + {partner(draw, x)})",
        lambda: f"({a} @ {b}.transpose(-1, -2))",
        lambda: f"(({a} @ {b}.transpose(-1, -2) * 0.25).softmax(-1) @ {b})",
        lambda: f"torch.addmm({partner(draw, x)}, {a}, {draw.parameter(depth, depth)}, beta={s}, alpha=0.5)",
        lambda: f"({a}.tanh() - torch.addmm({a} @ {square()}, {a}, {square()}, alpha={s}))",
        lambda: f"({term()} * {s} * {draw.scalar()})",
        lambda: f"F.scaled_dot_product_attention({a}, {b}, {b}, is_causal={draw.choice(True, False)})",
    )()
    return activation(draw, whole)


def reduction(draw: Draw) -> str:
    a, x = draw.tensor(lambda x: x.dim() > 0)
    d, keep = axis(draw, x), draw.choice(True, False)
    return draw.choice(
        f"{a}.sum([{d}], {keep})", f"{a}.mean([{d}], {keep})", f"{a}.amax([{d}], {keep})", f"{a}.sum()",
        f"{a}.softmax({d})", f"{a}.log_softmax({d})", f"torch.layer_norm({a}, [{a}.size(-1)], None, None, 0.1)",
        f"torch.linalg.vector_norm({a}, 2, [{d}], {keep})", f"{a} - {a}.mean([-1], True)",
        f"{a} * ({a}.pow(2).mean([-1], True) + 0.1).rsqrt()", f"{a}[{a} > 0.3].sum()",
    )  # fmt: skip


def join(draw: Draw) -> str:
    a, x = draw.tensor(lambda x: x.dim() > 0)
    others = [draw.tensor(lambda y: y.shape == x.shape)[0] for _ in range(draw.choice(0, 1, 1, 2))]
    parts = [draw.choice(part, activation(draw, part)) for part in (a, *others)]
    return f"torch.{draw.choice('cat', 'cat', 'stack')}([{', '.join(parts)}], {axis(draw, x)})"


def convolution(draw: Draw) -> str:
    a, x = draw.tensor(floating(3, 4))
    channels, rank = x.size(1), x.dim() - 2
    size, groups = draw.choice(1, 2, 3, 3), draw.choice(1, 1, max(channels, 1))
    out = draw.choice(channels, channels, 2 * groups, 9 * groups)
    weight = draw.parameter(out, channels // groups, *[size] * rank)
    bias = draw.choice(None, draw.parameter(out))
    y = f"torch.conv{rank}d({a}, {weight}, {bias}, [{draw.choice(1, 1, 2)}], [{size // 2}], [1], {groups})"
    if draw.choice(True, False, False):
        statistics = ", ".join(draw.parameter(out, positive=True) for _ in range(4))
        y = f"torch.batch_norm({y}, {statistics}, False, 0.1, 1e-5, False)"
    y = activation(draw, draw.choice(y, y, f"({y} + {a})"))
    return draw.choice(
        y, y, y, f"{y}.flatten(1)", f"{y}.transpose(1, -1)", f"{y}[:, 1:]", f"{y}.mean([-1])",
        f"torch.max_pool{rank}d({y}, [3], [2], [1])", f"torch._C._nn.avg_pool2d({y}, [2], [1], [1])",
    )  # fmt: skip


def edited_list(draw: Draw, name: str) -> tuple[str, str, str]:
    """The first value of the list `name`, an expression that reads it, and a statement that edits it."""
    a, x = draw.tensor(lambda x: x.dim() > 0)
    b, _ = draw.tensor(lambda y: y.shape == x.shape)
    d, e = axis(draw, x), axis(draw, x)
    source = draw.choice(a, f"{a}.to(torch.float64)", f"{a}.to(torch.int64)")
    reduced = f"{source}.{draw.choice('sum', 'mean', 'amax', 'flip')}({name})"
    joined = f"torch.{draw.choice('cat', 'stack')}({name}, {d})"
    joined_edit = draw.choice(f"{name}.append({b})", f"{name}[0] = {b}", f"{name}.reverse()", f"{name}.pop()")
    return draw.choice(
        (f"[{d}]", reduced, draw.choice(f"{name}[0] = {e}", f"{name}.append({e})", f"{name} += [{e}]")),
        (f"[{d}, {e}]", reduced, draw.choice(f"{name}.pop()", f"del {name}[0]", f"{name}.remove({d})")),
        (f"list({a}.size())", f"{a}.reshape({name})", draw.choice(f"{name}.reverse()", f"{name}.insert(0, 1)")),
        (f"[{a}, {b} * 2]", joined, joined_edit),
        (f"list({a}.unbind(0))", joined, draw.choice(f"{name}.reverse()", f"{name}.extend({b}.unbind(0))")),
    )


def write(draw: Draw) -> str:
    """A statement that changes a tensor in place."""
    a, x = draw.tensor()
    # Eager's result is unspecified where the source overlaps the target in part, so the source is never a bare view.
    b, s = f"{partner(draw, x)}.{draw.choice('clone', 'abs', 'neg')}()", draw.scalar()
    return draw.choice(
        f"{a}.add_({b})", f"{a}.mul_({b})", f"{a}.sub_({b}, alpha={s})", f"{a}.copy_({b})", f"{a}.mul_({s})",
        f"{a}.add_({s})", f"{a}.relu_()", f"{a}.tanh_()", f"{a}.clamp_(-1, 1)", f"{a}.add_({a})", f"{a}[0].zero_()",
        f"{a}[..., :1].fill_({s})", f"{a}[-1] = {a}[0] * 2", f"{a}.masked_fill_({b} > 0.4, {s})",
        f"{a}.transpose(0, -1)[1:].neg_()", f"{a}.reshape(-1).add_(1)",
        f"{a}.add_({a} @ {draw.parameter(x.size(-1), x.size(-1))})" if x.dim() else f"{a}.neg_()",
    )  # fmt: skip


EXPRESSIONS = [*[unary] * 3, *[binary] * 5, *[view] * 5, *[product] * 3, *[reduction, join, convolution] * 2, cast]
