"""`torch.compile(model, backend="stillrun")`. Dynamo guards each graph, so the translation has no checks of its own."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.source import is_from_unspecialized_param_buffer_source
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from stillrun._compile import settings_of
from stillrun._export.graph import named_arguments, translate
from stillrun._export.source import Source, UnsupportedError, tuple_of, type_of
from stillrun._model import Method, StandIn

Graph = Callable[..., Any]
warned: set[str] = set()


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Graph:
    """The options are those of `stillrun.compile`, and `freeze`. Every `mode` is the same to it."""
    settings = settings_of({name: value for name, value in (options or {}).items() if name != "freeze"})
    try:
        check_is_inference(module)
        program = Program(module, settings)
        unfrozen = program.compile({})
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].removeprefix("stillrun: ")
        if cause not in warned:
            warned.add(cause)
            warnings.warn(f"stillrun: {cause}. Such graphs run in eager mode.", stacklevel=2)
        return module.forward
    graph = Frozen(program, inputs) if (options or {}).get("freeze") else unfrozen
    return leaving_grad_mode(graph, module)


def check_is_inference(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if str(getattr(node.target, "__module__", "")).startswith(("torch._functorch", "torch._C._functorch")):
            raise UnsupportedError("stillrun: a graph uses a transform of torch.func")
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
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                self.module = make_fx(Unboxed(module).run, tracing_mode="symbolic", pre_dispatch=True)(*examples)
        except Exception as error:
            raise UnsupportedError(f"stillrun: a graph does not trace to ATen's operators: {error}") from error
        self.written = {i for i, example in enumerate(examples) if version_of(example) != versions[i]}
        self.statistics: set[int] = set()  # A norm in training writes to these, and leaves their version as it is.
        for i, placeholder in enumerate(self.module.graph.find_nodes(op="placeholder")):
            for call in map(named_arguments, placeholder.users):
                if placeholder in (call.get("running_mean"), call.get("running_var")):
                    (self.written if call.get("training") or call.get("use_input_stats") else self.statistics).add(i)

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


@dataclass(frozen=True)
class Snapshot:
    """A model with constant weights, and what those were, by their place among the arguments."""

    model: Graph
    buffers: dict[int, Tensor]
    versions: dict[int, int]
    statistics: dict[int, Tensor]  # copies

    def changed(self, args: Sequence[Any]) -> list[int]:
        return (
            [i for i, buffer in self.buffers.items() if args[i] is not buffer]
            + [i for i, version in self.versions.items() if args[i]._version != version]
            + [i for i, values in self.statistics.items() if not torch.equal(args[i], values)]
        )


class Frozen:
    """Dynamo hands one graph the weights of any instance of a class, so each set of parameters has its own model.

    A module has a graph for each break and each shape, and they must agree. So parameters that PyTorch knows to have
    changed are frozen again. A buffer that changes, as another graph may make it, becomes an argument.
    """

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.program = program
        weights = [
            i
            for i, node in enumerate(program.inputs)
            if i not in program.written
            and isinstance(inputs[i], Tensor)
            and is_from_unspecialized_param_buffer_source(node._dynamo_source)
        ]
        self.parameters = [i for i in weights if isinstance(inputs[i], nn.Parameter)]
        self.buffers = [i for i in weights if i not in self.parameters]
        self.snapshots: dict[tuple[int, ...], Snapshot] = {}

    def __call__(self, *args: Any) -> Any:
        key = tuple([id(args[i]) for i in self.parameters])
        snapshot = self.snapshots.get(key)
        if snapshot is None:
            for i in self.parameters:
                weakref.finalize(args[i], forget, weakref.ref(self), key)  # Another tensor may get its id.
        if snapshot is None or snapshot.changed(args):
            snapshot = self.snapshots[key] = self.freeze(args, snapshot)
        return snapshot.model(*args)

    def freeze(self, args: Sequence[Any], old: Snapshot | None) -> Snapshot:
        changed = old.changed(args) if old else []
        self.buffers = [i for i in self.buffers if i not in changed and version_of(args[i]) is not None]
        constants = {i: args[i] for i in self.parameters + self.buffers}
        return Snapshot(
            self.program.compile(constants),
            {i: args[i] for i in self.buffers},
            {i: weight._version for i, weight in constants.items() if version_of(weight) is not None},
            {i: args[i].clone() for i in self.buffers if i in self.program.statistics},
        )


def forget(owner: "weakref.ref[Frozen]", key: tuple[int, ...]) -> None:
    if frozen := owner():
        frozen.snapshots.pop(key, None)
