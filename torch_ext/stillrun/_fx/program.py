"""Translates an `ExportedProgram`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from stillrun._compat.quiet import muted_stderr
from stillrun._compat.tracing import tracing
from stillrun._fx.arithmetic import compute
from stillrun._fx.builder import Builder, UnsupportedError, Value, example_of
from stillrun._fx.graph import Translator, is_functorch, may_write, results_of
from stillrun._fx.guards import Guard, Quantity, SizeGuards, all_hold, check_kind, count_failures
from stillrun._fx.higher_order import casts_on_cpu
from stillrun._fx.operators import aten, call
from stillrun._fx.quantized import with_plain_layers
from stillrun._fx.signature import Signature
from stillrun._fx.spellings import SQUEEZES
from stillrun._model.layout import Conventions
from stillrun._weights.draft import Draft


def translate_exports(
    exports: Sequence["Export"],
    conventions: Conventions | None = None,
    exact: bool = False,
) -> Draft:
    """Makes one program of the exports of a module for different sizes. A call takes the first that fits.

    With `exact`, quantised layers stay the operators that they are spelled with.
    """
    last = exports[-1]
    out_spec = last.program.call_spec.out_spec
    if any(export.program.call_spec.out_spec != out_spec for export in exports):
        raise UnsupportedError("stillrun: the result nests in another way at another size")
    builder = Builder()
    names = getattr(last.program.module_call_graph[0].signature, "forward_arg_names", None)
    signature = Signature(builder, names, last.program.call_spec.in_spec, last.input_examples())
    for leaf in signature.leaves:
        check_kind(builder, leaf)
    guards = [export.guards(signature) for export in exports]

    def first_that_fits(index: int) -> list[Value]:
        add_graph = partial(exports[index].add_graph, builder, signature, exact)
        if index + 1 < len(exports):
            return builder.branch(all_hold(builder, guards[index]), add_graph, partial(first_that_fits, index + 1))
        if index == 0:
            enforce(builder, guards[0])
        else:
            builder.branch(all_hold(builder, guards[index]), tuple, partial(refuse_as_the_nearest, builder, guards))
        return add_graph()

    result = signature.result(out_spec, first_that_fits(0), last.result_examples())
    signature.describe_leaves(out_spec, last.result_examples())
    return builder.finish(result, signature.layout(conventions or Conventions()))


def enforce(builder: Builder, guards: Sequence[Guard]) -> tuple[()]:
    for guard in guards:
        guard.enforce(builder)
    return ()


def refuse_as_the_nearest(builder: Builder, guards: Sequence[Sequence[Guard]]) -> tuple[()]:
    """The error is that of the export with the fewest guards that fail. Another's would blame a size that is fine."""
    counts = [count_failures(builder, each) for each in guards]
    fewest = compute(builder, "min", *counts)
    for count, each in reversed(list(zip(counts, guards, strict=True))):
        builder.branch(compute(builder, "eq", count, fewest), partial(enforce, builder, each))
    return ()


def nodes_of(program: ExportedProgram) -> list[fx.Node]:
    graphs = [part.graph for part in program.graph_module.modules() if isinstance(part, fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def needs_spelling_out(program: ExportedProgram) -> bool:
    """Autocast, `torch.vmap` and weights that are tensor subclasses each stand for plain operators on plain tensors."""
    autocast = torch.ops.higher_order.wrap_with_autocast
    return any(
        is_functorch(node.target) or (node.target is autocast and casts_on_cpu(*node.args))
        for node in nodes_of(program)
    ) or any(map(is_traceable_wrapper_subclass, [*program.state_dict.values(), *program.constants.values()]))


class Export:
    def __init__(self, program: ExportedProgram, least_size: int | None = None) -> None:
        """With a `least_size`, sizes of 0 and 1 are guarded like any other. Without, they pass as PyTorch lets them."""
        self.program, self.least_size = program, least_size
        # The sizes that are known to be right at 1, whatever its guards say: by the place of the tensor, and the axis.
        self.admitted_ones: set[tuple[int, int]] = set()
        self.formulas = list(program._guards_code)  # Tracing a loaded program again would forget them.
        if needs_spelling_out(program):
            with tracing(), muted_stderr():
                self.program = program.run_decompositions({})
            self.formulas += [formula for formula in self.program._guards_code if formula not in self.formulas]
        specs = self.program.graph_signature
        self.inputs = list(zip(specs.input_specs, self.program.graph.find_nodes(op="placeholder"), strict=True))
        self.outputs = list(zip(specs.output_specs, results_of(self.program.graph_module), strict=True))

    def input_examples(self) -> list[Any]:
        examples: list[Any] = []
        for spec, node in self.inputs:
            if spec.kind != InputKind.USER_INPUT:
                continue
            if any(torch.Tag.inplace_view in getattr(user.target, "tags", ()) for user in node.users):
                # The node has the shape that the model leaves it in.
                examples.append(pytree.tree_leaves(self.program.example_inputs)[len(examples)])
            else:
                examples.append(getattr(spec.arg, "value", example_of(node)))
        return examples

    def result_examples(self) -> list[Any]:
        return [example_of(node) for spec, node in self.outputs if spec.kind == OutputKind.USER_OUTPUT]

    def guards(self, signature: Signature) -> list[Guard]:
        leaves = [replace(leaf, example=x) for leaf, x in zip(signature.leaves, self.input_examples(), strict=True)]
        not_one = [] if self.least_size is None else self.squeezed_sizes()
        tensors = [leaf for leaf in leaves if isinstance(leaf.example, torch.Tensor)]
        ones = [Quantity.of(tensors[place], "size", axis) for place, axis in self.admitted_ones]
        found = SizeGuards(leaves, self.program.range_constraints, self.least_size).find(self.formulas, not_one)
        return [guard.admitting_one(ones) for guard in found]

    def squeezed_sizes(self) -> list[Any]:
        """Export takes it that `squeeze` keeps each dynamic dimension, and records nothing. At size 1 that is false."""
        sizes = []
        for node in (node for node in nodes_of(self.program) if node.target in SQUEEZES):
            shape = example_of(node.args[0]).shape
            axes: Any = node.args[1] if len(node.args) > 1 else range(len(shape))
            sizes += [shape[axis] for axis in ([axes] if isinstance(axes, int) else axes) if shape]
        return [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]

    def add_graph(self, builder: Builder, signature: Signature, exact: bool) -> list[Value]:
        """Gives the leaves of the result."""
        leaves = iter(signature.leaves)
        held = {**self.program.state_dict, **self.program.constants}
        written = {output.target for output, _ in self.outputs}
        constants = {
            node.name: held[spec.target]
            for spec, node in self.inputs
            if spec.target and spec.target not in written and not any(may_write(user.target) for user in node.users)
        }
        module = self.program.graph_module
        module = module if exact else with_plain_layers(builder, module, constants)
        inputs = []
        for (spec, _), node in zip(self.inputs, module.graph.find_nodes(op="placeholder"), strict=True):
            if spec.kind == InputKind.TOKEN or (node.name in constants and not node.users):
                inputs.append(builder.value(None))
            else:
                inputs.append(builder.weight(held[spec.target], spec.target) if spec.target else next(leaves).value)
        for name, thing in held.items():
            builder.add_name(thing, name)
        translator = Translator(builder, module, checks_ranks=self.least_size is not None)
        outputs = translator.run(inputs)

        # A mutation names an argument by its node, and a buffer by its place in the model.
        targets: dict[tuple[str, str | None], Value] = {
            (f"{spec.kind.name}_MUTATION", spec.target or node.name): value
            for (spec, node), value in zip(self.inputs, inputs, strict=True)
        }
        writes, written_in_place = {}, {}
        results = [(output, node) for (output, _), node in zip(self.outputs, results_of(module), strict=True)]
        for (output, node), value in zip(results, outputs, strict=True):
            if target := targets.get((output.kind.name, output.target)):
                writes[target] = value
                if output.kind == OutputKind.USER_INPUT_MUTATION or was_in_place(node):
                    written_in_place[node] = target
            elif output.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN):
                raise UnsupportedError(f"stillrun: the export has a {output.kind.name} result, which is for training")
        if len(writes) > 1:  # A value may be, or view, the target of another write.
            writes = {target: call(builder, aten.clone.default, value) for target, value in writes.items()}
        for target, value in writes.items():
            call(builder, aten.copy_.default, target, value)
        translator.move_with_views(written_in_place)
        return translator.values_of([node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT])


def was_in_place(node: fx.Node) -> bool:
    """Whether the model wrote the value into its buffer, and did not assign a new tensor to that name."""
    return bool(re.search(r"(?<!_)_$|\.__i\w+__$|__setitem__$", node.meta.get("torch_fn", [""])[-1]))
