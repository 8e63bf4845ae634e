"""Writes the operators that a call runs into a graph, while they run on the real tensors."""

import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from stillrun._capture.changes import written_by
from stillrun._capture.journal import Journal
from stillrun._capture.numbers import Symbol, Tape, difference, fixed, symbol_of, value_of
from stillrun._fx.spellings import SQUEEZES
from stillrun._weights.freed import Freed
from stillrun._weights.memory import storage_of

aten = torch.ops.aten

# If one gives back the tensor that it was given, it does so at every size.
IDLE = ("to", "type_as", "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "resolve_conj")

# PyTorch calls these around other operators, and with no look at a size.
INCIDENTAL = (aten.detach, aten.alias, aten.to, aten.lift_fresh, aten.view_as, aten.resolve_conj, aten.resolve_neg)

# The sizes of their results depend on data, though no tag says so.
UNTAGGED = (
    aten.where.default,
    aten.nonzero_numpy.default,
    aten.repeat_interleave.self_Tensor,
    aten.tensor_split.tensor_indices_or_sections,
    aten.narrow.Tensor,
    aten._pack_padded_sequence.default,
    aten._pad_packed_sequence.default,
)

SHIFTS = (aten.add.Tensor, aten.sub.Tensor)
NOT_THE_USERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parents[1]) + "/")


class Recorder:
    """The graph's placeholders are the call's inputs, and then its weights: the other tensors that it met."""

    def __init__(self, journal: Journal, enter_subclass: Callable[..., Any]) -> None:
        self.tape, self.journal, self.enter_subclass = Tape(), journal, enter_subclass
        self.nodes: dict[int, tuple[weakref.ref[Tensor], fx.Node]] = {}
        self.last_placeholder: fx.Node | None = None
        self.weights: dict[fx.Node, Tensor] = {}
        self.outside: set[int] = set()  # the storages of all placeholders
        self.written: dict[int, fx.Node | None] = {}  # of those, each with the last guard before its first write
        self.counters: dict[fx.Node, int] = {}  # the inputs that hold one integer, with their storages
        self.operators = 0
        self.is_in_function = False  # of PyTorch's, whose arguments the recording has seen
        self.depth = 0  # of operators that stand for others

    def placeholder(self, example: Any) -> fx.Node:
        graph = self.tape.graph
        with graph.inserting_after(self.last_placeholder) if self.last_placeholder else graph.inserting_before(None):
            self.last_placeholder = node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = example_for(example)
        if isinstance(example, Tensor):
            self.bind(example, node)
            self.outside.add(storage_of(example))
            self.journal.add_tensor(example)
        return node

    def add_input(self, leaf: Any) -> Any:
        """Gives what the model gets in its place."""
        if not isinstance(leaf, Tensor):
            return Symbol.of(self.tape, self.placeholder(leaf), leaf).shown()
        node = self.placeholder(alias := leaf.detach())
        if leaf.dtype == torch.long and leaf.dim() == 0:
            self.counters[node] = storage_of(leaf)
        return alias

    def bind(self, tensor: Tensor, node: fx.Node) -> None:
        self.nodes[id(tensor)] = weakref.ref(tensor), node

    def node_of(self, tensor: Tensor) -> fx.Node:
        known = self.nodes.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not isinstance(tensor, Freed):
            self.journal.refuse(f"it has a tensor of the class {type(tensor).__name__}")
        if not tensor.is_cpu:
            self.journal.refuse("it has a tensor that is not on the CPU")
        self.weights[node := self.placeholder(tensor)] = tensor
        return node

    def is_weight(self, tensor: Tensor) -> bool:
        known = self.nodes.get(id(tensor))
        return not known or known[0]() is not tensor or known[1] in self.weights

    def ask(self, op: OpOverload, tensor: Tensor, value: int, *axis: int) -> Any:
        """A size or the like. Those of a weight are among what the graph depends on anyway."""
        if self.is_weight(tensor):
            return value
        node, varies = self.node_of(tensor), op not in (aten.sym_size.int, aten.sym_numel.default)
        after = self.last_placeholder if node.op == "placeholder" else node
        return self.tape.symbol(value, op, node, *axis, varies=varies, after=after).shown()

    def read(self, op: Any, value: Any, *args: Any) -> Symbol:
        """A number that depends on a tensor's values."""
        operands = self.as_nodes(args)
        return Symbol(self.tape, value, op, operands, varies=True, after=next(iter(reversed(self.tape.graph.nodes))))

    def as_tensor(self, number: Any) -> Any:
        """For a sum of sizes and of inputs' items: the node of the same sum on tensors, or else None.

        That needs no item to be read, which would cut the plan in two.
        """
        if type(number) is not Symbol or not number.varies:
            return number.node if type(number) is Symbol else number
        if number.target is aten.item.default:
            (source,) = number.operands
            return source if source in self.counters and self.counters[source] not in self.written else None
        if number.target not in (operator.add, operator.sub):
            return None
        a, b = number.operands
        if not varies(a) and number.target is operator.add:
            a, b = b, a
        terms = self.as_tensor(a) if varies(a) else None, self.as_tensor(b)
        op = aten.add.Tensor if number.target is operator.add else aten.sub.Tensor
        return None if None in terms else self.tape.add(op, terms, hollow(torch.Size(), torch.long))

    def fix_sizes(self, values: Iterable[Any]) -> None:
        """For tensors whose sizes have been read out of sight."""
        for value in values:
            if isinstance(value, list | tuple):
                self.fix_sizes(value)
            elif isinstance(value, Tensor):
                with torch._C.DisableTorchFunction():
                    sizes = value.shape
                for axis, size in enumerate(sizes):
                    fixed(self.ask(aten.sym_size.int, value, size, axis))

    def as_nodes(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.node_of(value)
        if isinstance(value, list | tuple):
            return [self.as_nodes(item) for item in value]
        if isinstance(value, torch.Generator):
            self.journal.refuse("it draws from a torch.Generator of its own")
        return symbol.node if type(symbol := symbol_of(value)) is Symbol else symbol

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operator, and adds it."""
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        self.operators += op.overloadpacket not in INCIDENTAL and not self.depth
        for x in args:
            if isinstance(x, Tensor) and type(x) is not Tensor and is_traceable_wrapper_subclass(x):
                return self.spell_out(x, op, args, kwargs)
        if not self.is_in_function and op.overloadpacket not in INCIDENTAL:
            self.fix_sizes([*args, *kwargs.values()])
        if op is aten.lift_fresh.default:  # Each call must get a tensor of its own.
            op, args = aten.clone.default, (self.journal.hold(args[0].clone()),)
        elif op in (aten.arange.start, aten.arange.start_step) and is_moving_range(*args):
            count = self.run(aten.arange.default, (difference(args[1], args[0]),), kwargs)
            return self.run(aten.add.Tensor, (count, args[0]), {})
        return self.add(op, args, kwargs)

    def spell_out(self, tensor: Tensor, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A subclass, such as a quantised weight, stands for operators on the plain tensors within it."""
        self.depth += 1
        try:
            return self.enter_subclass(type(tensor), op, args, kwargs)
        finally:
            self.depth -= 1

    def add(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_shift = (
            op in SHIFTS and varies(args[1]) and isinstance(args[1], torch.SymInt) and args[0].dtype == torch.long
        )
        shift = self.as_tensor(symbol_of(args[1])) if is_shift else None
        node_args = [self.node_of(args[0]), shift] if shift else self.as_nodes(args)
        node_kwargs = {name: self.as_nodes(x) for name, x in kwargs.items()}
        written = written_by(op, args, kwargs)
        for tensor in written:
            self.note_write(op, tensor)
        try:
            result = op(*as_values(args), **{name: as_values(x) for name, x in kwargs.items()})
        except Exception as error:
            self.journal.errors.append(error)
            raise
        if not written and isinstance(result, Tensor) and any(result is x for x in args):
            if op.overloadpacket.__name__ in IDLE and "memory_format" not in kwargs:
                return result
            result = aten.alias.default(result)  # For other sizes or strides it may be a copy.
        node = self.tape.add(op, node_args, None, node_kwargs)
        node.stack_trace = origin()
        self.tape.has_sizes_from_data |= takes_sizes_from_data(op, args)
        self.add_result(node, result, [id(x) for x in written])
        if op in SQUEEZES:
            self.tape.symbol(result.dim(), aten.dim.default, node).fixed()
        return result

    def add_result(self, node: fx.Node, result: Any, written: list[int]) -> None:
        node.meta["val"] = example_for(result)
        if isinstance(result, Tensor):
            if not (id(result) in written and self.is_weight(result)):
                self.bind(result, node)
        elif isinstance(result, list | tuple):
            if isinstance(result, list):
                self.tape.symbol(len(result), len, node).fixed()
            for index, item in enumerate(result):
                self.add_result(self.tape.add(operator.getitem, [node, index]), item, written)
        elif isinstance(result, int | float):  # It goes on through C++, as a plain number.
            Symbol.of(self.tape, node, result).fixed()
        elif result is not None and not isinstance(result, torch.ScriptObject):
            self.journal.refuse(f"it calls {node.target}, which gives a {type(result).__name__}")

    def note_write(self, op: OpOverload, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) in self.outside:
            if torch.Tag.inplace_view in op.tags and self.node_of(tensor).op == "placeholder":
                self.journal.refuse(f"it reshapes an argument or a weight in place, by {op.overloadpacket.__name__}")
            self.written.setdefault(storage, self.tape.last_guard)
            self.journal.before_write(tensor)


def as_values(value: Any) -> Any:
    return [as_values(item) for item in value] if isinstance(value, list | tuple) else value_of(value)


def varies(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(varies, value))
    return type(symbol := symbol_of(value)) is Symbol and symbol.varies


def is_moving_range(start: Any, end: Any, step: Any = 1) -> bool:
    """Such as the positions of new tokens. As a fixed range plus a number, it needs no plan for each start."""
    are_whole = all(type(value_of(number)) is int for number in (start, end)) and type(step) is int
    return are_whole and step == 1 and varies(start) and not varies(difference(end, start))


def takes_sizes_from_data(op: OpOverload, args: tuple[Any, ...]) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    is_known = op.namespace == "aten" and torch.Tag.dynamic_output_shape not in op.tags and op not in UNTAGGED
    return not is_known or (torch.Tag.pointwise not in op.tags and varies(args))


def example_for(value: Any) -> Any:
    """What the translation looks at. It holds no memory."""
    if isinstance(value, Tensor):
        return hollow(value.shape, value.dtype)
    return list(map(example_for, value)) if isinstance(value, list | tuple) else value


@lru_cache(maxsize=1024)
def hollow(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    with torch._C._DisableTorchDispatch():
        return torch.empty(shape, dtype=dtype, device="meta")


def origin() -> str:
    """The innermost line that is the user's, as an export spells it."""
    frame: FrameType | None = sys._getframe(3)
    while frame and frame.f_code.co_filename.startswith(NOT_THE_USERS):
        frame = frame.f_back
    return sys.intern(f'File "{frame.f_code.co_filename}", line {frame.f_lineno}') if frame else ""
