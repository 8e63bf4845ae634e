"""What an export calls in place of functions that it would record wrongly, or for one size only.

Some operators take a size as a plain integer, or are made of code that reads sizes as such, so export fixes the size.
Each of those has a stand-in here that is known to export only by the shape of its result. The translation calls the
operator itself again.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional
from torch.utils import _pytree as pytree

aten = torch.ops.aten
library = torch.library.Library("stillrun_stand_ins", "DEF")

STOOD_FOR: dict[OpOverload, OpOverload] = {}  # The operator of ATen that each stand-in is translated to.

PYTHON_ONLY = ("requires_grad", "return_indices")


def contiguous(tensor: Tensor, **options: Any) -> Any:
    """Export leaves out a `contiguous()` that does nothing to the example, though other strides need it."""
    # Of an alias, or the graph would take the result for the tensor itself from here on.
    return aten.contiguous.default(aten.alias.default(tensor), **options)


STAND_INS: dict[Any, Callable[..., Any]] = {Tensor.contiguous: contiguous}


def add_stand_in(op: OpOverload, like_result: Callable[..., Any], *functions: Callable[..., Any]) -> None:
    """`like_result` takes the operator's arguments by name. `functions` are Python's names for the operator."""
    schema = op._schema
    name = schema.name.partition("::")[2]
    library.define(name + re.sub(r"\bint\b(?!\[)", "SymInt", "".join(str(schema).partition("(")[1:])))
    library.impl(name, op, "CompositeExplicitAutograd")
    names = [argument.name for argument in schema.arguments]
    defaults = {argument.name: argument.default_value for argument in schema.arguments}

    def fake(*args: Any, **kwargs: Any) -> Any:
        return like_result(**defaults | dict(zip(names, args, strict=False)) | kwargs)

    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    stand_in = getattr(torch.ops.stillrun_stand_ins, name).default
    STOOD_FOR[stand_in] = op
    for function in functions:
        STAND_INS[function] = preferring(stand_in, function)


def preferring(stand_in: OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        # Python's functions spell some defaults as None, and have options that the operator lacks.
        given = {name: x for name, x in kwargs.items() if x is not None and (name not in PYTHON_ONLY or x)}
        if any(map(is_dynamic, pytree.tree_leaves((args, given)))):
            with suppress(RuntimeError):  # They fit another overload, or none.
                return stand_in(*args, **given)
        return function(*args, **kwargs)

    return call


def is_dynamic(value: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in (value.shape if isinstance(value, Tensor) else [value]))


def like_istft(
    self: Tensor, n_fft: int, hop_length: int | None, center: bool, length: int | None, **rest: Any
) -> Tensor:
    if length is None:
        length = (hop_length or n_fft // 4) * (self.size(-1) - 1) + (n_fft % 2 if center else n_fft)
    return self.new_empty(
        *self.shape[:-2], length, dtype=self.dtype if rest["return_complex"] else self.dtype.to_real()
    )


def like_max_pool(self: Tensor, ceil_mode: bool, **sizes: list[int]) -> Tensor:
    window = {name: [int(name != "padding"), size[0]] for name, size in sizes.items() if size}
    return torch.max_pool2d(self.unsqueeze(-2), ceil_mode=ceil_mode, **window).squeeze(-2)


def like_rnn(input: Tensor, hx: Tensor, bidirectional: bool, batch_first: bool, **_: Any) -> tuple[Tensor, Tensor]:
    steps, batch = input.size(int(batch_first)), hx.size(1)
    output = input.new_empty(steps, batch, hx.size(2) * (1 + bidirectional))
    return output.transpose(0, 1) if batch_first else output, hx.new_empty(hx.shape)


def like_kron(self: Tensor, other: Tensor) -> Tensor:
    rank = max(self.dim(), other.dim())
    left, right = ([1] * (rank - x.dim()) + list(x.shape) for x in (self, other))
    return self.new_empty([a * b for a, b in zip(left, right, strict=True)], dtype=torch.result_type(self, other))


def like_take_along(self: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return self.new_empty(indices.numel())
    sizes = list(self.shape)
    sizes[dim] = 1
    return self.new_empty(torch.broadcast_shapes(sizes, indices.shape))


def like_vector(size: str, length: Callable[[Any], Any] = lambda size: size) -> Callable[..., Tensor]:
    return lambda **named: torch.empty(length(named[size]), dtype=named["dtype"])


for window in ("bartlett_window", "blackman_window", "hamming_window", "hann_window"):
    add_stand_in(getattr(aten, window).default, like_vector("window_length"), getattr(torch, window))
add_stand_in(aten.linspace.default, like_vector("steps"), torch.linspace)
add_stand_in(aten.logspace.default, like_vector("steps"), torch.logspace)
add_stand_in(aten.fft_fftfreq.default, like_vector("n"), torch.fft.fftfreq)
add_stand_in(aten.fft_rfftfreq.default, like_vector("n", lambda n: n // 2 + 1), torch.fft.rfftfreq)
add_stand_in(aten.istft.default, like_istft, torch.istft, Tensor.istft)
add_stand_in(aten.max_pool1d.default, like_max_pool, torch.max_pool1d, functional.max_pool1d)
add_stand_in(aten.rnn_tanh.input, like_rnn, torch.rnn_tanh)
add_stand_in(aten.rnn_relu.input, like_rnn, torch.rnn_relu)
add_stand_in(aten.kron.default, like_kron, torch.kron, Tensor.kron)
add_stand_in(aten.take_along_dim.default, like_take_along, torch.take_along_dim, Tensor.take_along_dim)
add_stand_in(
    aten.linalg_multi_dot.default,
    lambda tensors: tensors[0].new_empty(tensors[0].shape[:-1] + tensors[-1].shape[1:]),
    torch.linalg.multi_dot,
)
