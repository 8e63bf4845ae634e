"""One graph of Dynamo's, ready to compile."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from stillrun._fx.builder import Builder, UnsupportedError, type_of
from stillrun._fx.graph import named_arguments, results_of, translate
from stillrun._weights.draft import Draft

Graph = Callable[..., Any]


def unboxed(placeholder: fx.Node) -> Any:
    """Its example. Dynamo passes a float that varies as a tensor, and then this is the float."""
    items = [user.meta.get("example_value") if user.target == "item" else None for user in placeholder.users]
    is_float = items and all(isinstance(item, torch.SymFloat) and item.node.has_hint() for item in items)
    return items[0] if is_float else placeholder.meta["example_value"]


class Unboxed(fx.Interpreter):
    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_float = target == "item" and not isinstance(args[0], Tensor)
        return args[0] if is_float else super().call_method(target, args, kwargs)


class Program:
    """Dynamo's graph of Python calls, traced again to ATen's operators."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.examples = [node.meta["example_value"] for node in self.inputs]
        examples = [unboxed(node) for node in self.inputs]
        versions = [version_of(example) for example in examples]
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                self.module = make_fx(Unboxed(module).run, tracing_mode="symbolic", pre_dispatch=True)(*examples)
        except Exception as error:
            raise UnsupportedError(f"stillrun: a graph does not trace to ATen's operators: {error}") from error
        self.written = {i for i, example in enumerate(examples) if version_of(example) != versions[i]}
        traced = [node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")]
        results = [node.meta.get("val") for node in results_of(self.module) if isinstance(node, fx.Node)]
        # A write through a result that views one of these must reach it, and no copy.
        self.viewed = {i for i, x in enumerate(traced) if any(share_storage(x, result) for result in results)}
        # A norm in training writes to its statistics, and leaves their version as it is.
        for i, placeholder in enumerate(self.module.graph.find_nodes(op="placeholder")):
            for call in map(named_arguments, placeholder.users):
                is_training = call.get("training") or call.get("use_input_stats")
                if is_training and placeholder in (call.get("running_mean"), call.get("running_var")):
                    self.written.add(i)

    def translate(self, constants: Mapping[int, Tensor]) -> Draft:
        """Gives a program that takes all the graph's arguments, and ignores those that are constants."""
        builder = Builder()
        inputs = [builder.parameter(f"_v{i}", type_of(example)) for i, example in enumerate(self.examples)]
        for i, node in enumerate(self.inputs):
            if i in constants:
                inputs[i] = builder.value(constants[i])
            if unboxed(node) is not self.examples[i]:
                inputs[i] = builder.convert(inputs[i], "float")
        return builder.finish(builder.tuple_of(translate(builder, self.module, inputs)))


def share_storage(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.untyped_storage() is b.untyped_storage()


def version_of(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None
