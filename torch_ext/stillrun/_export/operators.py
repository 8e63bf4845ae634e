"""The operators that are not called as the graph spells them."""

import re

import torch

from stillrun._export.source import DTYPES, UnsupportedArithmeticError

aten = torch.ops.aten

# The namespace of the operators that stand for those of ATen, under the same names, while a module is exported.
TWINS = "stillrun_twins"

# Arithmetic on sizes, by the name of the Python function.
ARITHMETIC = {
    **{
        name: f"{{0}} {sign} {{1}}"
        for name, sign in {
            "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%",
            "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
            "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
        }.items()
    },
    **{name: f"_aten.{name}({{0}})" for name in ("floor", "ceil", "sqrt", "log", "sin", "cos", "tan")},
    **{name: f"_aten.{name}({{0}})" for name in ("sinh", "cosh", "tanh", "asin", "acos", "atan")},
    **{name: f"_prim.{name}({{0}}, {{1}})" for name in ("min", "max")},
    "abs": "_prim.abs({0})",
    "neg": "-{0}",
    "pos": "{0}",
    "not": "not {0}",
    "not_": "not {0}",
    "ite": "{1} if {0} else {2}",
    "pow": "_aten.pow({0}, {1})",
    # TorchScript's own would round: its power of integers is a float, and it divides two logarithms.
    "integer_pow": f"_aten.Int(_aten.pow(_aten.scalar_tensor({{0}}, dtype={DTYPES[torch.int64]}), {{1}}))",
    "log2": f"_aten.Float(_aten.log2(_aten.scalar_tensor({{0}}, dtype={DTYPES[torch.float64]})))",
    "round": "_aten.Int(_aten.round({0}))",
    "int": "_aten.Int({0})",
    "trunc": "_aten.Int({0})",
    "float": "_aten.Float({0})",
}  # fmt: skip


def arithmetic(function: str, operands: list[str]) -> str:
    """The call of a function such as `mul`, `floor` or `sym_max`."""
    name = function.lstrip("_").removeprefix("sym_")
    if name in ("min", "max") and len(operands) > 2:
        return arithmetic(name, [operands[0], arithmetic(name, operands[1:])])
    if name == "round" and operands[1:] == ["None"]:
        operands = operands[:1]
    if name not in ARITHMETIC or len(set(re.findall(r"{\d}", ARITHMETIC[name]))) != len(operands):
        raise UnsupportedArithmeticError(
            f"stillrun: the graph calls {function} on {len(operands)} value(s), which is no operator"
        )
    return ARITHMETIC[name].format(*operands)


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

# Each is a format over the names in the operator's schema. Decomposing a graph swaps operators for inner ones, which
# also give results for the backward pass. Where nothing reads those, the outer one comes back, since plans know it.
FIRST_RESULT = {
    aten.sym_size.int: "_aten.size({self}, {dim})",
    aten.sym_stride.int: "_aten.stride({self}, {dim})",
    aten.sym_numel.default: "_aten.numel({self})",
    aten.sym_storage_offset.default: "_aten.storage_offset({self})",
    aten.view.dtype: "_stillrun._view_as_dtype({self}, {dtype})",
    aten.detach_.default: "{self}",
    aten.lift_fresh_copy.default: "_aten.clone({self})",
    aten._softmax.default: "_aten.softmax({self}, {dim})",
    aten._log_softmax.default: "_aten.log_softmax({self}, {dim})",
    aten._adaptive_avg_pool2d.default: "_aten.adaptive_avg_pool2d({self}, {output_size})",
    aten._to_copy.default: "_aten.to({self}, dtype={dtype}, layout={layout}, copy=True, memory_format={memory_format})",
    aten.native_layer_norm.default: "_aten.layer_norm({input}, {normalized_shape}, {weight}, {bias}, {eps})",
    aten._native_batch_norm_legit_no_training.default: (
        "_aten.batch_norm({input}, {weight}, {bias}, {running_mean}, {running_var}, False, {momentum}, {eps}, False)"
    ),
    aten.max_pool2d_with_indices.default: (
        "_aten.max_pool2d({self}, {kernel_size}, {stride}, {padding}, {dilation}, {ceil_mode})"
    ),
}

SQUEEZES = [getattr(op, overload) for op in (aten.squeeze, aten.squeeze_) for overload in ("default", "dim", "dims")]
