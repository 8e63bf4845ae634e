"""`keep_eager=False`: gives up the parameters that have been packed, and lets later captures do without them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from stillrun._fx.builder import Builder
from stillrun._fx.operators import aten, call
from stillrun._weights.freed import FREED, Freed, substitute
from stillrun._weights.weight_set import WeightSet

# Kernels read the packed form for these. For any other operator a weight is unpacked while it runs.
PRODUCTS = (aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default, aten.embedding.default)

# While a capture or an eager call goes on, the accelerated modules within it run their own code.
is_passing_through: ContextVar[bool] = ContextVar("is_passing_through", default=False)


def refuse_state_dict(*_: object) -> None:
    raise RuntimeError(f"stillrun: state_dict {FREED}")


def free_packed(root: nn.Module, weights: WeightSet) -> bool:
    """Gives whether there were any."""
    parameters = [(name, x) for name, x in root.named_parameters(remove_duplicate=False) if type(x) is nn.Parameter]
    freed: dict[int, Tensor] = {}
    for name, parameter in parameters:
        record = weights.packed_record(parameter) if parameter.is_floating_point() else None
        if record and id(parameter) not in freed:
            freed[id(parameter)] = nn.Parameter(Freed(parameter, record, weights), requires_grad=False)
            record.storage = None
        if record:
            path, _, own_name = name.rpartition(".")
            setattr(root.get_submodule(path), own_name, freed[id(parameter)])
    return bool(freed)


@contextmanager
def substituting(weights: WeightSet) -> Iterator[None]:
    """For a capture."""
    products: dict[Any, Callable[..., Any]] = {}

    def run(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op not in PRODUCTS or kwargs:
            args, kwargs = pytree.tree_map_only(Freed, lambda x: packed_of(x).unpacked(x), (args, kwargs))
            return op(*args, **kwargs)
        key = op, *(None if is_live(x) else id(x) if isinstance(x, Freed) else x for x in args)
        if key not in products:
            products[key] = product_of(op, args, weights)
        return products[key](*filter(is_live, args))

    tokens = substitute.set(run), is_passing_through.set(True)
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        substitute.reset(tokens[0])
        is_passing_through.reset(tokens[1])


def is_live(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, Freed)


def packed_of(freed: Freed) -> Any:
    return freed.record.packed


def product_of(op: OpOverload, args: Any, weights: WeightSet) -> Callable[..., Any]:
    """A model of one operator, which takes those of its tensors that are not freed."""
    builder = Builder()
    given = [builder.parameter(f"_v{i}", "Tensor") if is_live(x) else x for i, x in enumerate(args)]
    given = [packed_of(x).stand_in(x) if isinstance(x, Freed) else x for x in given]
    draft = builder.finish(call(builder, op, *given))
    return weights.build(draft, list(draft.tensors.values())).forward
