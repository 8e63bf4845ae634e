"""`torch.compile(model, backend="stillrun")`. Dynamo guards each graph, so the translation has no checks of its own."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.source import is_from_unspecialized_param_buffer_source
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from stillrun._export.graph import translate
from stillrun._export.source import Source, UnsupportedError, tuple_of, type_of
from stillrun._model import Method, StandIn

Graph = Callable[..., Any]
warned: set[str] = set()


def backend(module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None) -> Graph:
    """The options are those of `stillrun.compile`, and `freeze`, which makes constants of the weights."""
    settings = {name: str(value) for name, value in (options or {}).items() if name != "freeze"}
    try:
        check_is_inference(module)
        program = Program(module, settings)
        unfrozen = program.compile({})
    except UnsupportedError as error:
        if str(error) not in warned:
            warned.add(str(error))
            warnings.warn(f"{error}. Such graphs run in eager mode.", stacklevel=2)
        return module.forward
    graph = Frozen(program, inputs) if (options or {}).get("freeze") else unfrozen
    return leaving_grad_mode(graph, module)


def check_is_inference(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("example_value")):
            if isinstance(value, Tensor) and value.grad_fn and node.op != "placeholder":
                raise UnsupportedError("stillrun: a graph needs gradients, which torch.no_grad() would turn off")
            if isinstance(value, Tensor) and value.device.type != "cpu":
                raise UnsupportedError("stillrun: a graph has tensors that are not on the CPU")
    if torch.is_autocast_enabled("cpu"):
        raise UnsupportedError("stillrun: a graph is under autocast")


def leaving_grad_mode(graph: Graph, module: fx.GraphModule) -> Graph:
    """A graph may end inside a `no_grad` block, and must leave the thread so."""
    modes = [node.args[0] for node in module.graph.nodes if node.target is torch._C._set_grad_enabled]
    if not modes or modes[-1] == torch.is_grad_enabled():
        return graph

    def call(*args: Any) -> Any:
        results = graph(*args)
        torch.set_grad_enabled(modes[-1])
        return results

    return call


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

    def __init__(self, module: fx.GraphModule, settings: dict[str, str]) -> None:
        self.settings = settings
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.examples = [node.meta["example_value"] for node in self.inputs]
        examples = [unboxed(node) for node in self.inputs]
        versions = [version_of(example) for example in examples]
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            self.module = make_fx(Unboxed(module).run, tracing_mode="symbolic", pre_dispatch=True)(*examples)
        self.written = {i for i, example in enumerate(examples) if version_of(example) != versions[i]}

    def compile(self, constants: Mapping[int, Tensor]) -> Graph:
        """It takes all the graph's arguments, and ignores those that are constants."""
        source = Source()
        parameters = {source.new_name(): type_of(example) for example in self.examples}
        inputs = [source.attribute(constants[i]) if i in constants else name for i, name in enumerate(parameters)]
        for i, node in enumerate(self.inputs):
            if unboxed(node) is not self.examples[i]:
                inputs[i] = source.let(f"_aten.Float({inputs[i]})")
        results = translate(source, self.module, inputs)
        return Method(StandIn(source.compile(parameters, tuple_of(results), self.settings)), "forward")


def version_of(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


class Frozen:
    """Dynamo hands one graph the weights of any instance of a class, so each set of parameters has its own model.

    A buffer is a constant until a call finds it changed, since another graph of the same module may write to it.
    """

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.program = program
        unwritten = [i for i in range(len(inputs)) if i not in program.written]
        self.parameters = [i for i in unwritten if isinstance(inputs[i], nn.Parameter)]
        self.buffers = [
            i
            for i in unwritten
            if i not in self.parameters
            and version_of(inputs[i]) is not None
            and is_from_unspecialized_param_buffer_source(program.inputs[i]._dynamo_source)
        ]
        self.models: dict[tuple[int, ...], tuple[Graph, list[Tensor], list[int]]] = {}

    def __call__(self, *args: Any) -> Any:
        key = tuple([id(args[i]) for i in self.parameters])
        model, buffers, versions = self.models.get(key) or self.add(key, args)
        if buffers:
            now = [args[i] for i in self.buffers]
            if not all(map(is_, now, buffers)) or [buffer._version for buffer in now] != versions:
                states = zip(self.buffers, now, buffers, versions, strict=True)
                self.buffers = [i for i, new, old, version in states if new is old and new._version == version]
                self.models.clear()
                model, _, _ = self.add(key, args)
        return model(*args)

    def add(self, key: tuple[int, ...], args: Sequence[Any]) -> tuple[Graph, list[Tensor], list[int]]:
        buffers = [args[i] for i in self.buffers]
        model = self.program.compile({i: args[i] for i in self.parameters + self.buffers})
        self.models[key] = entry = model, buffers, [buffer._version for buffer in buffers]
        for i in self.parameters:
            weakref.finalize(args[i], self.models.pop, key, None)  # Another tensor may get its id.
        return entry
