"""Compiles an `ExportedProgram`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from stillrun._export.graph import casts_on_cpu, example_of, results_of, translate
from stillrun._export.guards import SizeGuards, check_kinds
from stillrun._export.operators import SQUEEZES
from stillrun._export.signature import Signature
from stillrun._export.source import Source, UnsupportedError
from stillrun._layout import ATTRIBUTE
from stillrun._model import Model


def compile_exports(exports: Sequence["Export"], settings: dict[str, str]) -> Model:
    """They are of one module, for different sizes. A call takes the first that fits, or gets the last one's error."""
    *others, last = exports
    source = Source()
    names = getattr(last.program.module_call_graph[0].signature, "forward_arg_names", None)
    signature = Signature(source, names, last.program.call_spec.in_spec, last.input_examples())
    check_kinds(source, signature.leaves)

    results = [source.new_name() for _ in last.result_examples()]
    with ExitStack() as otherwise:
        for export in others:
            if export.program.call_spec.out_spec != last.program.call_spec.out_spec:
                raise UnsupportedError("stillrun: the result nests in another way at another size")
            fits = source.let("True")
            export.write_guards(source, signature, fits)
            with source.block(f"if {fits}"):
                source.assign(results, export.write_graph(source, signature))
            otherwise.enter_context(source.block("else"))
        last.write_guards(source, signature, None)
        source.assign(results, last.write_graph(source, signature))

    result = signature.result(last.program.call_spec.out_spec, results, last.result_examples())
    if layout := signature.layout():
        source.attributes[ATTRIBUTE] = layout.as_text()
    return Model(source.compile(signature.parameters, result, settings), layout)


class Export:
    def __init__(self, program: ExportedProgram, least_size: int | None = None) -> None:
        """With a `least_size`, sizes of 0 and 1 are guarded like any other. Without, they pass as PyTorch lets them."""
        self.program, self.least_size = program, least_size
        if any(casts_on_cpu(*node.args) for node in self.calls(torch.ops.higher_order.wrap_with_autocast)):
            self.program = program.run_decompositions({})  # which spells out the casts
        specs = self.program.graph_signature
        self.inputs = list(zip(specs.input_specs, self.program.graph.find_nodes(op="placeholder"), strict=True))
        self.outputs = list(zip(specs.output_specs, results_of(self.program.graph_module), strict=True))

    def calls(self, *targets: Any) -> list[fx.Node]:
        graphs = [part.graph for part in self.program.graph_module.modules() if isinstance(part, fx.GraphModule)]
        return [node for graph in graphs for node in graph.nodes if node.target in targets]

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

    def write_guards(self, source: Source, signature: Signature, flag: str | None) -> None:
        leaves = [replace(leaf, example=x) for leaf, x in zip(signature.leaves, self.input_examples(), strict=True)]
        guards = SizeGuards(source, leaves, self.program.range_constraints, self.least_size, flag)
        guards.write(self.program._guards_code)
        if self.least_size is None:
            return
        # Export takes it that `squeeze` keeps each dynamic dimension, and records nothing. At size 1 that is false.
        for node in self.calls(*SQUEEZES):
            shape = example_of(node.args[0]).shape
            axes: Any = node.args[1] if len(node.args) > 1 else range(len(shape))
            for axis in [axes] if isinstance(axes, int) else axes:
                if shape and isinstance(shape[axis], torch.SymInt):
                    guards.check_not_one(shape[axis].node.expr)

    def write_graph(self, source: Source, signature: Signature) -> list[str]:
        """Gives an expression for each leaf of the result."""
        leaves = iter(signature.leaves)
        held = {**self.program.state_dict, **self.program.constants}
        inputs = [
            "None"
            if spec.kind == InputKind.TOKEN
            else source.attribute(held[spec.target])
            if spec.target
            else next(leaves).variable
            for spec, _ in self.inputs
        ]
        outputs = translate(source, self.program.graph_module, inputs, checks_ranks=self.least_size is not None)

        # A mutation names an argument by its node, and a buffer by its place in the model.
        targets: dict[tuple[str, str | None], str] = {
            (f"{spec.kind.name}_MUTATION", spec.target or node.name): value
            for (spec, node), value in zip(self.inputs, inputs, strict=True)
        }
        results, writes = [], {}
        for (output, _), value in zip(self.outputs, outputs, strict=True):
            if output.kind == OutputKind.USER_OUTPUT:
                results.append(value)
            elif target := targets.get((output.kind.name, output.target)):
                writes[target] = value
            elif output.kind != OutputKind.TOKEN:
                raise UnsupportedError(f"stillrun: the export has a {output.kind.name} result, which is for training")
        if len(writes) > 1:  # A value may be, or view, the target of another write.
            writes = {target: source.let(f"_aten.clone({value})") for target, value in writes.items()}
        for target, value in writes.items():
            source.write(f"_aten.copy_({target}, {value})")
        return results
