"""Finds the layers that torchao or PT2E has quantised, and gives them to the integer kernels.

Each becomes the plain operator on the weight that its integers stand for, with a spec to round that by the model's own
scales, which gives the same integers back. The operators that round activations go: the kernels do that themselves,
at least as finely, and only for the input of a product or a convolution.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from stillrun import _C
from stillrun._fx.builder import Builder, example_of
from stillrun._fx.graph import named_arguments
from stillrun._fx.operators import RESHAPES, aten

FAMILIES = ("torchao", "quantized_decomposed")
TRANSPOSES = (aten.t.default, aten.permute.default)
CASTS = (aten._to_copy.default, aten.to.dtype)
RUN = 32  # The kernels' groups are multiples of it.
NO_RANGE = (0.0, 0.0)  # The kernels choose scales as they run.


def is_a(node: Any, *verbs: str) -> bool:
    """`verbs` are how the names of the families' operators start."""
    family, _, name = str(getattr(node, "target", "")).partition(".")
    return family in FAMILIES and name.startswith(verbs)


def with_plain_layers(builder: Builder, module: fx.GraphModule, held: Mapping[str, Any]) -> fx.GraphModule:
    """`held` has the constant placeholders by name. Gives `module` itself if it has no such layer."""
    if not any(getattr(value, "dtype", None) in (torch.int8, torch.uint8) for value in held.values()):
        return module
    rewriter = Rewriter(builder, fx.GraphModule(module, copy.deepcopy(module.graph)), held)
    return rewriter.module if rewriter.run() else module


class Rewriter:
    def __init__(self, builder: Builder, module: fx.GraphModule, held: Mapping[str, Any]) -> None:
        self.builder, self.module, self.graph, self.held = builder, module, module.graph, held
        self.needless: set[fx.Node] = set()

    def run(self) -> bool:
        for node in list(self.graph.nodes):
            if is_a(node, "dequantize_") and self.constant(node.args[0]) is not None:
                self.replace_dequantized(node)
            elif node.target is aten.mm.default and getattr(node.args[1], "target", None) in CASTS:
                self.replace_cast(node.args[1])
            elif node.target is aten._int_mm.default:
                self.replace_integer_product(node)
        if not self.needless:
            return False
        for node in list(self.graph.nodes):
            if is_a(node, "dequantize_") and is_a(rounded := node.args[0], "quantize_"):
                self.replace(node, self.cast(rounded.args[0], node))
        for node in reversed(list(self.graph.nodes)):
            if node in self.needless and all(
                user.target is aten._assert_tensor_metadata.default for user in node.users
            ):
                self.erase(node)
        return True

    def erase(self, node: fx.Node) -> None:
        for check in list(node.users):
            self.graph.erase_node(check)
        self.needless |= {x for x in node.all_input_nodes if x.op == "call_function" and not x.is_impure()}
        self.graph.erase_node(node)

    def replace(self, node: fx.Node, other: fx.Node) -> None:
        node.replace_all_uses_with(other)
        self.needless.add(node)

    def add(self, like: fx.Node, op: Any, *args: Any) -> fx.Node:
        with self.graph.inserting_before(like):
            node = self.graph.call_function(op, args)
        node.stack_trace = like.stack_trace
        return node

    def cast(self, node: fx.Node, like: fx.Node) -> fx.Node:
        return self.add(like, aten.to.dtype, node, example_of(like).dtype)

    def constant(self, node: Any) -> Any:
        """None unless it is a constant, or a view of one."""
        if not isinstance(node, fx.Node):
            return node
        if node.target in RESHAPES + TRANSPOSES and len(node.all_input_nodes) == 1:
            base = self.constant(node.args[0])
            return None if base is None else node.target(base, *node.args[1:])
        return self.held.get(node.name) if node.op == "placeholder" else None

    def weight(self, like: fx.Node, integers: Tensor, values: Any, scales: Tensor, axis: int, inputs: Any) -> fx.Node:
        """`values` gives the floats. `scales` are over [output, group], and `inputs` is the node that it multiplies."""
        key = (integers.data_ptr(), integers.shape, integers.stride(), tuple(scales.flatten()[:16].tolist()))
        limits = range_of(inputs)
        if is_new := key not in self.builder.dequantized:
            self.builder.dequantized[key] = values(), limits
        floats, first_limits = self.builder.dequantized[key]
        if is_new or limits != first_limits:  # The last spec holds, and a layer has one range at most.
            self.builder.specs += specs_for(floats, scales.float(), axis, inputs, limits if is_new else NO_RANGE)
        setattr(self.module, name := f"_dequantized_{like.name}", floats)
        with self.graph.inserting_before(like):
            node = self.graph.create_node("get_attr", name)
        node.meta["val"] = floats
        return node

    def replace_dequantized(self, node: fx.Node) -> None:
        nodes = named_arguments(node)
        given = {name: self.constant(x) for name, x in nodes.items()}
        if any(given[name] is None and x is not None for name, x in nodes.items()):
            return
        integers, scales = given["input"], torch.as_tensor(given.get("scales", given.get("scale")))
        if integers.dim() < 2 or integers.is_floating_point():
            return
        block = given.get("block_size", [0, 0])
        axis = given.get("axis", 1 if block[0] == len(integers) and block[-1] == 1 else 0)
        scales = scales.expand(integers.shape[axis]) if scales.numel() == 1 and scales.dim() < 2 else scales
        scales = scales.reshape(integers.shape[axis], -1) if scales.numel() % integers.shape[axis] == 0 else scales[:0]
        target: Any = node.target
        self.replace(node, self.weight(node, integers, lambda: target(**given), scales, axis, input_beside(node)))

    def replace_cast(self, node: Any) -> None:
        """The scales follow the product, and join its epilogue."""
        integers, dtype = self.constant(node.args[0]), example_of(node).dtype
        if integers is not None and integers.dtype == torch.int8 and dtype.is_floating_point:
            ones = torch.ones(integers.shape[1], 1)
            self.replace(node, self.weight(node, integers, lambda: integers.to(dtype), ones, 1, None))

    def replace_integer_product(self, node: fx.Node) -> None:
        """`_int_mm(quantize(x) + 128, w) - 128 * w.sum(0)`, times the scales of `x`, is `x @ w`."""
        integers = self.constant(node.args[1])
        rounded: Any = node.args[0]
        while rounded.target in (*RESHAPES, *CASTS, aten.add.Tensor):
            rounded = rounded.args[0]
        scaled = only_user(node)
        while scaled and scaled.target in (aten.sub.Tensor, aten.sub_.Tensor, *CASTS):
            scaled = only_user(scaled)
        chooser = next(iter(getattr(rounded.args[2], "args", ())), None) if is_a(rounded, "quantize_affine") else None
        mapping = chooser.args[1] if is_a(chooser, "choose_qparams_affine") else None  # type: ignore[union-attr]
        if integers is None or not mapping or not scaled or scaled.target is not aten.mul.Tensor:
            return
        if mapping == "ASYMMETRIC":  # The zero points' part is taken off next.
            scaled = only_user(scaled)
            while scaled and scaled.target in CASTS:
                scaled = only_user(scaled)
            if not scaled or scaled.target is not aten.sub.Tensor:
                return
        x, ones = rounded.args[0], torch.ones(integers.shape[1], 1)
        weight = self.weight(scaled, integers, lambda: integers.to(example_of(x).dtype), ones, 1, rounded)
        rows = self.add(scaled, aten.reshape.default, x, [-1, len(integers)])
        self.replace(scaled, self.cast(self.add(scaled, aten.mm.default, rows, weight), scaled))


def only_user(node: fx.Node) -> fx.Node | None:
    users = [user for user in node.users if user.target is not aten._assert_tensor_metadata.default]
    return users[0] if len(users) == 1 else None


def input_beside(weight: fx.Node) -> Any:
    """The node that rounds what the weight multiplies, or None."""
    user = only_user(weight)
    while user and user.target in TRANSPOSES:
        user = only_user(user)
    x: Any = user.args[user.target is aten.addmm.default] if user else None
    while getattr(x, "target", None) in RESHAPES:
        x = x.args[0]
    return x.args[0] if is_a(x, "dequantize_") and is_a(x.args[0], "quantize_") else None


def range_of(rounded: Any) -> tuple[float, float]:
    given = {} if rounded is None else named_arguments(rounded)
    if not isinstance(scale := given.get("scale"), float):
        return NO_RANGE
    zero = given["zero_point"]
    return min(given["quant_min"] - zero, 0) * scale, max(given["quant_max"] - zero, 0) * scale


def specs_for(
    weight: Tensor, scales: Tensor, axis: int, rounded: Any, limits: tuple[float, float]
) -> list[_C.QuantSpec]:
    """Empty if no format holds the weight exactly. It then stays in floats."""
    rows = weight.movedim(axis, 0).flatten(1)
    groups = scales.shape[1] if scales.numel() else 0
    if not groups or (groups > 1 and (weight.dim() > 2 or rows.shape[1] % (groups * RUN))):
        return []
    steps = rows.unflatten(1, (groups, -1)).float() / scales[..., None].where(scales[..., None] != 0, 1)
    low, high = steps.round().aminmax(dim=2)
    slack = 0.01 + 64 * torch.finfo(weight.dtype).eps  # The floats are rounded too.
    if not (low.min() >= -128 and high.max() <= 127 and (steps - steps.round()).abs().max() < slack):
        return []
    bits = 4 if (high - low).max() <= 15 else 8
    if groups > 1 or rounded is None:
        return [_C.QuantSpec(weight, bits, axis, group=rows.shape[1] // groups if groups > 1 else 0, scales=scales)]
    return [_C.QuantSpec(weight, bits, axis, "own quantized", 4 * RUN, limits, scales=scales)]
