"""Compiles a plain module, by exporting it on examples."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import _patches
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stillrun._call import Call, outcome
from stillrun._check import check
from stillrun._export.program import Export, compile_exports
from stillrun._export.source import UnsupportedError
from stillrun._layout import register_hugging_face_cache
from stillrun._messages import quietly
from stillrun._model import Model
from stillrun._originals import copy_module

ADVICE = (
    'Try the result of torch.jit.script, or torch.compile(model, backend="stillrun"), which runs in Python what it '
    "cannot capture."
)


@dataclass(frozen=True)
class Attempt:
    dynamic_shapes: Any
    # Export usually takes a dynamic size to be 2 or more. Told not to, it records what the model asks of size 1.
    admits_size_one: bool = True


def compile_module(module: nn.Module, example: Call, dynamic_shapes: Any, settings: dict[str, str]) -> Model:
    if any(type(part).__module__.startswith("transformers.") for part in module.modules()):
        register_hugging_face_cache()
    example = in_order(module, example, keep_order=isinstance(dynamic_shapes, list | tuple))
    try:
        capture = Capture(module, settings)
        model = capture.add(example, dynamic_shapes)
    except Exception as error:
        cause = str(error).strip().partition("\n\n")[0].removeprefix("stillrun: ")
        if isinstance(error, GuardOnDataDependentSymNode):
            cause += "\nWrite control flow that depends on data with torch.cond or torch.while_loop."
        raise RuntimeError(f"stillrun: cannot capture {type(module).__name__}: {cause}\n{ADVICE}") from error

    # Many models, and PyTorch's own layers, take another path at size 1. That path gets a graph of its own.
    for other in across_size_one(example, capture.exports[0][0]) if dynamic_shapes is None else []:
        if refuses(model, other):
            with suppress(Exception):  # Then the guards go on refusing such sizes.
                outcome(copy_module(module), other)
                model = capture.add(other, None)
    return model


class Capture:
    """The exports of one module, each with the example that it was made on."""

    def __init__(self, module: nn.Module, settings: dict[str, str]) -> None:
        self.module, self.settings = module, settings
        self.subject = copy_module(module)  # All the exports share its weights.
        self.exports: list[tuple[Export, Call]] = []

    def add(self, example: Call, dynamic_shapes: Any) -> Model:
        """Gives a model of all the exports so far."""
        *hopeful, last = attempts(example, dynamic_shapes)
        for attempt in hopeful:
            try:
                return self.try_to_add(example, attempt)
            except (GuardOnDataDependentSymNode, UnsupportedError):
                raise  # Fewer dynamic dimensions would not help.
            except Exception:
                continue
        return self.try_to_add(example, last)

    def try_to_add(self, example: Call, attempt: Attempt) -> Model:
        with (
            quietly(),
            torch.no_grad(),
            KeepContiguous(),
            symbolic_config.patch(backed_size_oblivious=attempt.admits_size_one),  # type: ignore[attr-defined]
            _patches.register_lstm_while_loop_decomposition(),  # Without these the number of steps is fixed.
            _patches.register_gru_while_loop_decomposition(),
        ):
            program = torch.export.export(self.subject, *example, dynamic_shapes=attempt.dynamic_shapes)
        exports = [*self.exports, (Export(program, 0 if attempt.admits_size_one else 2), example)]
        exports.sort(key=lambda pair: sum(tensor.numel() for tensor in pair[1].tensors()))  # the most general last
        model = compile_exports([export for export, _ in exports], self.settings)

        # The second call shows state that the export did not see.
        try:
            check(model, self.module, [example, example])
        except AssertionError as difference:
            raise ValueError(
                f"called twice on the examples, the export differs from the module. {difference} "
                "An export keeps state only in buffers, and changes no Python object among its arguments."
            ) from None
        self.exports = exports
        return model


class KeepContiguous(TorchFunctionMode):
    """Export leaves out a `contiguous()` that does nothing to the example, though other strides need it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            # Of an alias, or the graph would take the result for the tensor itself from here on.
            return torch.ops.aten.contiguous.default(torch.ops.aten.alias.default(*args), **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def in_order(module: nn.Module, example: Call, keep_order: bool) -> Call:
    """The example with as many arguments by position as the module allows, and tensors of its own.

    Export would take one tensor that is passed twice for one input.
    """
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tuple(example))
    try:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"stillrun: the examples do not fit {type(module).__name__}.forward: {error}") from None
    return Call(args, kwargs) if keep_order else Call(bound.args, bound.kwargs)


def attempts(example: Call, dynamic_shapes: Any) -> Iterator[Attempt]:
    """From the most general on. A dimension of size 1 may be one that the model broadcasts or squeezes."""
    if dynamic_shapes is not None:
        yield from (Attempt(dynamic_shapes), Attempt(dynamic_shapes, admits_size_one=False))
        return
    tensors = example.tensors()
    tried = []
    for is_dynamic, admits_size_one in (
        (lambda axis, size: True, True),
        (lambda axis, size: size > 1 or axis == 0, True),
        (lambda axis, size: size > 1, True),
        (lambda axis, size: size > 1, False),
        (lambda axis, size: False, True),
    ):
        axes = [[axis for axis, size in enumerate(tensor.shape) if is_dynamic(axis, size)] for tensor in tensors]
        if (axes, admits_size_one) not in tried:
            tried.append((axes, admits_size_one))
            shapes = torch.export.ShapesCollection()
            for tensor, dynamic in zip(tensors, axes, strict=True):
                shapes[tensor] = dict.fromkeys(dynamic, torch.export.Dim.AUTO)
            yield Attempt(shapes, admits_size_one)


def across_size_one(example: Call, export: Export) -> Sequence[Call]:
    """The example with any of its batch and two lengths taken to size 1 or from there to 2."""
    traced = [leaf for leaf in export.input_examples() if isinstance(leaf, Tensor)]
    calls = [example]
    for axis in (0, 1):
        sizes = [
            tensor.size(axis)
            for tensor, fake in zip(example.tensors(), traced, strict=True)
            if tensor.dim() > axis and (tensor.size(axis) == 1 or isinstance(fake.size(axis), torch.SymInt))
        ]
        for size in [size for size in dict.fromkeys(sizes) if size > 0][: axis + 1]:
            calls += [resized(call, axis, size) for call in calls]
    return calls[1:]


def resized(call: Call, axis: int, size: int) -> Call:
    def resize(tensor: Tensor) -> Tensor:
        if tensor.shape[axis : axis + 1] != (size,):
            return tensor
        return torch.cat([tensor.narrow(axis, 0, 1)] * (2 if size == 1 else 1), axis)

    return Call(*pytree.tree_map_only(Tensor, resize, tuple(call)))


def refuses(model: Model, call: Call) -> bool:
    try:
        outcome(copy.deepcopy(model), call)
    except Exception:
        return True
    return False
