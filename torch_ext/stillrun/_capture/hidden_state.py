"""Finds what an export would freeze unseen: state outside buffers, strides, and Python's random numbers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from stillrun._capture.journal import Journal
from stillrun._capture.recording import Example, NewState, dry_run, plain_call, record
from stillrun._capture.state import Place
from stillrun._fx.builder import UnsupportedError
from stillrun._fx.spellings import guard
from stillrun._support.call import Call, outcome
from stillrun._support.copies import copy_module, copy_on_write
from stillrun._support.errors import NeedsEagerError
from stillrun._trees.flat import Form, Nest, Slot
from stillrun._verify.compare import compare


def refuse_hidden_state(module: nn.Module, call: Call) -> None:
    """What only a recording cannot do is no reason, and the export reports the model's own errors."""
    journal, module = Journal(), copy_module(module, copy_on_write)
    with suppress(Exception), torch.no_grad():
        example = Example.of(module, module.forward, plain_call, tuple(call), [])
        dry_run(example, example.run, journal)
    if journal.draws:
        raise UnsupportedError(f"stillrun: {journal.refusal}, and an export would keep one draw. Use torch.rand")
    if journal.reads_strides and depends_on_strides(module, call):
        raise UnsupportedError("stillrun: its answer depends on the strides of its inputs, which an export ignores")
    if any(change.module and change.attribute not in change.module._buffers for change in journal.changes):
        with suppress(NeedsEagerError), torch.no_grad():
            outcome(module, call)  # What only the first call sets is no state.
            if name := state_in_results(module, call, []):
                raise UnsupportedError(
                    f"stillrun: an export differs from the module, whose answer depends on '{name}', which each call "
                    "changes. An export keeps state only in buffers, so register it as one, or use stillrun.accelerate"
                )


def depends_on_strides(module: nn.Module, call: Call) -> bool:
    """Most code that asks for them only chooses between two ways to the same answer."""

    def answer(lay_out: Callable[[Tensor], Tensor]) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, lay_out, tuple(call))
        return outcome(copy_module(module, copy_on_write), Call(args, kwargs))["result"]

    try:
        return not compare(
            answer(lambda x: torch.stack([x, x], -1)[..., 0]), answer(Tensor.contiguous), ""
        ).is_tolerable
    except RuntimeError:  # A model that refuses other strides gives no wrong answer.
        return False


def state_in_results(module: nn.Module, call: Call, places: Sequence[Place]) -> str | None:
    """An attribute that is no buffer, and on which the result or the path depends."""
    example = Example.of(module, module.forward, plain_call, tuple(call), places)
    try:
        recording, *_ = record(example, shows_numbers=True)
    except NewState as found:
        return state_in_results(module, call, [*places, *found.places])
    graph = recording.module.graph
    given, made = (form.children[1] for form in (example.form, recording.result) if isinstance(form, Nest))
    results = graph.output_node().args[0]
    assert isinstance(given, Nest) and isinstance(results, tuple)
    needed = {*results[: len(results) - count_leaves(made)], *graph.find_nodes(op="call_function", target=guard)}
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    inputs: list[fx.Node] = graph.find_nodes(op="placeholder")[: len(example.leaves)]
    for (path, name), form in reversed(list(zip(places, given.children, strict=True))):
        own = [inputs.pop() for _ in range(count_leaves(form))]
        if name not in module.get_submodule(path)._buffers and not needed.isdisjoint(own):
            return f"{path}.{name}".lstrip(".")
    return None


def count_leaves(form: Form) -> int:
    return sum(map(count_leaves, form.children)) if isinstance(form, Nest) else isinstance(form, Slot)
