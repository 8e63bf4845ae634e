"""What `keep_eager=False` leaves in place of a parameter."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from stillrun._weights.record import Record

FREED = "needs the module's own weights, which keep_eager=False gives up"
SHARED = f"stillrun: it shares a part with another accelerated model, and capturing it {FREED}"

# While a graph is captured, this runs an operator on such parameters, from their packed form.
substitute: ContextVar[Callable[..., Any] | None] = ContextVar("substitute", default=None)


class Freed(Tensor):
    """A parameter with its shape, dtype and device, whose values only graphs can read."""

    record: Record
    owner: object

    @staticmethod
    def __new__(cls, like: Tensor, record: Record, owner: object) -> "Freed":
        layout: dict[str, Any] = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device, **layout)
        self.record, self.owner = record, owner
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if getattr(values, "record", None) is not self.record:
            raise RuntimeError(f"stillrun: assigning to a parameter's data {FREED}")

    def record_in(self, weights: object) -> Record:
        if weights is not self.owner:
            raise RuntimeError(SHARED)
        return self.record

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return Freed(args[0], args[0].record, args[0].owner)
        if (run := substitute.get()) and not func._schema.is_mutable:
            return run(func, args, kwargs or {})
        raise RuntimeError(f"stillrun: {func} {FREED}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise RuntimeError(f"stillrun: pickling {FREED}")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Freed({list(self.shape)}, {self.dtype})"
