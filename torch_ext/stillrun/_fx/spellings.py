"""The operators that are not called as the graph spells them."""

from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten


def guard(holds: bool, kind: type[Exception]) -> None:
    """The node by which a recording says what Python relied on."""
    if not holds:
        raise kind


# Checks that the guards on the inputs make needless, and bookkeeping.
IGNORED = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    torch.ops.profiler._record_function_enter_new.default,
    torch.ops.profiler._record_function_exit._RecordFunction,
    torch._C._set_grad_enabled,
    torch.amp.autocast_mode._exit_autocast,
}

PRIMITIVES = {
    aten.dim.default: "aten::dim",
    aten.sym_is_contiguous.default: "prim::is_contiguous",
    aten.sym_size.int: "aten::size",
    aten.sym_stride.int: "aten::stride",
    aten.sym_numel.default: "aten::numel",
    aten.sym_storage_offset.default: "aten::storage_offset",
}

# Decomposing a graph swaps operators for inner ones, which may also give results for the backward pass. Where nothing
# reads those, the outer one comes back, since plans know it. It takes the arguments of the same names, and these.
OUTER: dict[OpOverload, tuple[OpOverload, dict[str, Any]]] = {
    aten.lift_fresh_copy.default: (aten.clone.default, {}),
    aten._softmax.default: (aten.softmax.int, {}),
    aten._log_softmax.default: (aten.log_softmax.int, {}),
    aten._adaptive_avg_pool2d.default: (aten.adaptive_avg_pool2d.default, {}),
    aten._to_copy.default: (aten.to.dtype_layout, {"copy": True, "device": None, "pin_memory": None}),
    aten.native_layer_norm.default: (aten.layer_norm.default, {}),
    aten._native_batch_norm_legit_no_training.default: (
        aten.batch_norm.default,
        {"training": False, "cudnn_enabled": False},
    ),
    aten.max_pool2d_with_indices.default: (aten.max_pool2d.default, {}),
}

SQUEEZES = [getattr(op, overload) for op in (aten.squeeze, aten.squeeze_) for overload in ("default", "dim", "dims")]
