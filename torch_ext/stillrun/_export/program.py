"""Compiles an `ExportedProgram`."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from stillrun._export.graph import Translator, is_functorch, results_of
from stillrun._export.guards import SizeGuards, check_kinds
from stillrun._export.higher_order import casts_on_cpu
from stillrun._export.operators import SQUEEZES
from stillrun._export.signature import Signature
from stillrun._export.source import Source, UnsupportedError, example_of
from stillrun._layout import ATTRIBUTE, Conventions
from stillrun._messages import muted_stderr
from stillrun._model import Model
from stillrun._tracing import tracing


def compile_exports(
    exports: Sequence["Export"], settings: dict[str, str], conventions: Conventions | None = None
) -> Model:
    """They are of one module, for different sizes. A call takes the first that fits."""
    last = exports[-1]
    out_spec = last.program.call_spec.out_spec
    if any(export.program.call_spec.out_spec != out_spec for export in exports):
        raise UnsupportedError("stillrun: the result nests in another way at another size")
    source = Source()
    names = getattr(last.program.module_call_graph[0].signature, "forward_arg_names", None)
    signature = Signature(source, names, last.program.call_spec.in_spec, last.input_examples())
    check_kinds(source, signature.leaves)

    results = [source.new_name() for _ in last.result_examples()]
    with ExitStack() as otherwise:
        for export in exports[:-1]:
            with source.block(f"if {export.write_fits(source, signature)}"):
                source.assign(results, export.write_graph(source, signature))
            otherwise.enter_context(source.block("else"))
        if len(exports) > 1:
            with source.block(f"if not {last.write_fits(source, signature)}"):
                refuse_as_the_nearest(source, signature, exports)
        else:
            last.write_guards(source, signature)
        source.assign(results, last.write_graph(source, signature))

    result = signature.result(out_spec, results, last.result_examples())
    signature.describe_leaves(out_spec, last.result_examples())
    if layout := signature.layout(conventions or Conventions()):
        source.add_attribute(ATTRIBUTE, layout.as_text())
    return Model(source.compile(signature.parameters, result, settings), layout)


def refuse_as_the_nearest(source: Source, signature: Signature, exports: Sequence["Export"]) -> None:
    """The error is that of the export with the fewest guards that fail. Another's would blame a size that is fine."""
    counts = [export.write_fault_count(source, signature) for export in exports]
    for count, export in reversed(list(zip(counts, exports, strict=True))):
        with source.block(f"if {count} == _prim.min([{', '.join(counts)}])"):
            export.write_guards(source, signature)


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

    def write_fits(self, source: Source, signature: Signature) -> str:
        fits = source.let("True")
        self.write_guards(source, signature, lambda fault: source.write(f"{fits} = {fits} and not ({fault})"))
        return fits

    def write_fault_count(self, source: Source, signature: Signature) -> str:
        count = source.let("0")
        self.write_guards(source, signature, lambda fault: source.write(f"{count} += 1 if {fault} else 0"))
        return count

    def write_guards(self, source: Source, signature: Signature, note: Callable[[str], None] | None = None) -> None:
        leaves = [replace(leaf, example=x) for leaf, x in zip(signature.leaves, self.input_examples(), strict=True)]
        guards = SizeGuards(source, leaves, self.program.range_constraints, self.least_size, note)
        guards.write(self.formulas)
        if self.least_size is None:
            return
        # Export takes it that `squeeze` keeps each dynamic dimension, and records nothing. At size 1 that is false.
        for node in (node for node in nodes_of(self.program) if node.target in SQUEEZES):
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
        translator = Translator(source, self.program.graph_module, checks_ranks=self.least_size is not None)
        outputs = translator.run(inputs)

        # A mutation names an argument by its node, and a buffer by its place in the model.
        targets: dict[tuple[str, str | None], str] = {
            (f"{spec.kind.name}_MUTATION", spec.target or node.name): value
            for (spec, node), value in zip(self.inputs, inputs, strict=True)
        }
        writes, written_in_place = {}, {}
        for (output, node), value in zip(self.outputs, outputs, strict=True):
            if target := targets.get((output.kind.name, output.target)):
                writes[target] = value
                if output.kind == OutputKind.USER_INPUT_MUTATION or was_in_place(node):
                    written_in_place[node] = target
            elif output.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN):
                raise UnsupportedError(f"stillrun: the export has a {output.kind.name} result, which is for training")
        if len(writes) > 1:  # A value may be, or view, the target of another write.
            writes = {target: source.let(f"_aten.clone({value})") for target, value in writes.items()}
        for target, value in writes.items():
            source.write(f"_aten.copy_({target}, {value})")
        translator.move_with_views(written_in_place)
        return translator.expressions([node for spec, node in self.outputs if spec.kind == OutputKind.USER_OUTPUT])


def was_in_place(node: fx.Node) -> bool:
    """Whether the model wrote the value into its buffer, and did not assign a new tensor to that name."""
    return bool(re.search(r"(?<!_)_$|\.__i\w+__$|__setitem__$", node.meta.get("torch_fn", [""])[-1]))
