"""Captures a call of a live module by running it once, and leaves the module as it was."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx._lazy_graph_module import _LazyGraphModule

from stillrun._capture.changes import written_by
from stillrun._capture.dependencies import HOOKS, Dependencies
from stillrun._capture.functions import Functions
from stillrun._capture.journal import Journal
from stillrun._capture.numbers import fixed, value_of
from stillrun._capture.state import Place, module_at, read_state, write_state
from stillrun._compat.dispatch import operators_through
from stillrun._compat.padding import zeros_at_the_padding
from stillrun._compat.recording import libraries_for_recording
from stillrun._support.errors import NeedsEagerError, is_out_of_memory
from stillrun._support.messages import cause_of
from stillrun._trees.flat import Assembler, Edit, Edits, Flat, Form, Nest, classes_in, leaves_of
from stillrun._weights.memory import storage_of


class Restart(Exception):
    """Something has been learnt that changes how the call is taken apart."""


class NewState(Restart):
    def __init__(self, places: Iterable[Place]) -> None:
        self.places = list(places)


class Refusal(NeedsEagerError):
    """The call cannot be recorded, for as long as its dependencies stay as they are."""

    def __init__(self, reason: str, dependencies: Dependencies, is_for_numbers: bool = False) -> None:
        """With `is_for_numbers`, it may work if the model is shown plain numbers."""
        super().__init__(reason)
        self.dependencies, self.is_for_numbers = dependencies, is_for_numbers


def plain_call(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def take_apart(arguments: Any, module: nn.Module, state: Sequence[Place]) -> tuple[Flat, Form]:
    """The numbers in the state are leaves, since they are there to change."""
    flat = Flat()
    return flat, Nest(tuple, None, (flat.add(arguments), flat.add(read_state(module, state), counts=True)))


@dataclass(frozen=True)
class Example:
    """A call to record: `function(forward, *arguments)`. The form is that of the arguments and the module's state."""

    module: nn.Module
    forward: Callable[..., Any]
    function: Callable[..., Any]
    form: Form
    leaves: Sequence[Any]
    state: Sequence[Place]
    scratch: Sequence[Tensor]  # Leaves whose writes need no undoing.
    generator: torch.Generator

    @staticmethod
    def of(
        module: nn.Module, forward: Any, function: Any, arguments: Any, state: Sequence[Place], scratch: Any = ()
    ) -> "Example":
        flat, form = take_apart(arguments, module, state)
        generator = torch.default_generator.clone_state()
        return Example(module, forward, function, form, flat.leaves, state, scratch, generator)

    def arguments(self) -> Any:
        """In containers of their own."""
        return Assembler(self.leaves).build(self.form)[0]

    def run(self) -> Any:
        return self.function(self.forward, *self.arguments())


@dataclass(frozen=True)
class Recording:
    """A graph that takes the example's leaves and its weights, and gives the leaves of its edits and its result."""

    module: fx.GraphModule
    edits: tuple[Edit, ...]
    result: Form  # of the function's, and of the state after it
    dependencies: Dependencies
    written: list[int]  # among all that it takes
    shared: set[int]  # the weights that it writes, or that a result views
    guards_follow_writes: bool
    has_data_guards: bool


def record(example: Example, shows_numbers: bool) -> tuple[Recording, list[Tensor], list[Any]]:
    """Also gives the weights, and the *answer*: all that the result and the state held."""
    journal = Journal()
    functions = Functions(journal, shows_numbers)
    recorder = functions.recorder

    def call_script(call: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder.fix_sizes([*args, *kwargs.values()])
        with torch.jit._fuser.optimized_execution(False), torch._C.DisableTorchFunction():
            return call(script, *map(fixed, args), **{name: fixed(value) for name, value in kwargs.items()})

    def work() -> tuple[tuple[Edit, ...], Form, set[int], list[Any]]:
        given = Assembler([recorder.add_input(leaf) for leaf in example.leaves])
        for storages in (journal.storages, recorder.outside):
            storages -= set(map(storage_of, example.scratch))
        arguments, state = given.build(example.form)
        edits = Edits(given.objects)
        journal.read_attribute(object.__getattribute__, example.module, "forward")
        journal.add_classes(classes_in(example.form))
        write_state(example.module, example.state, state)
        with libraries_for_recording(call_script), operators_through(recorder.run), functions:
            outcome = example.function(example.forward, *arguments), read_state(example.module, example.state)
        flat, journal.reads_data = Flat(given.objects), recorder.tape.has_data_guards
        forms = edits.add_to(flat), flat.add(outcome)
        recorder.tape.graph.output(tuple(recorder.as_nodes(flat.leaves)))
        return *forms, {storage_of(x) for x in flat.leaves if isinstance(x, Tensor)}, answer_of(outcome, journal)

    try:
        try:
            with zeros_at_the_padding(example.module):
                edits, result, viewed, answer = journal.run(work, example.generator)
        finally:
            keep_others_changes(journal, example, example.run)
        check_changes(journal, example)
        if journal.errors:
            journal.refuse(f"it catches an operator's error, {cause_of(journal.errors[0])}")
        weights = [weakref.ref(recorder.weights.pop(node)) for node in list(recorder.weights)]
        if any(weight() is None for weight in weights):
            journal.refuse("it makes a tensor by other means than PyTorch's operators")
    except Exception as error:
        if isinstance(error, Restart) or is_out_of_memory(error):
            raise
        reason = journal.refusal or (str(error) if isinstance(error, NeedsEagerError) else None)
        dependencies = Dependencies.of(journal, example.state)
        raise Refusal(reason or f"it cannot be recorded. {cause_of(error)}", dependencies, not reason) from error
    finally:
        recorder.tape.close()
    tensors: list[Any] = [weight() for weight in weights]
    storages = [storage_of(x) if isinstance(x, Tensor) else None for x in (*example.leaves, *tensors)]
    recording = Recording(
        _LazyGraphModule(nn.Module(), recorder.tape.graph),
        edits,
        result,
        Dependencies.of(journal, example.state),
        [i for i, storage in enumerate(storages) if storage in recorder.written],
        {i for i, x in enumerate(tensors) if storage_of(x) in viewed or storage_of(x) in recorder.written},
        any(guard is not recorder.tape.last_guard for guard in recorder.written.values()),
        recorder.tape.has_data_guards,
    )
    return recording, tensors, answer


def check_changes(journal: Journal, example: Example) -> None:
    """Of all that a call can change, a graph carries the attributes and the buffers of the module and its parts."""
    if journal.refusal:
        raise NeedsEagerError(journal.refusal)
    paths = {id(module): path for path, module in example.module.named_modules()}
    for key, (stranger, _) in journal.attributes.items():
        if key not in paths and any(vars(stranger).get(name) for name in HOOKS):
            journal.refuse(f"it calls a {type(stranger).__name__} that has a hook, which a graph would not call")
    places: dict[Place, None] = {}
    for change in journal.changes:
        module, name = change.module, change.attribute
        if module is None or id(module) not in paths:
            journal.refuse(f"it changes '{change.name}', which is no attribute of the module")
        if name in (*module._parameters, *module._modules) or any(
            isinstance(x, nn.Parameter | nn.Module) for x in change.gained
        ):
            journal.refuse(f"it assigns the parameter or the submodule '{name}'")
        places[paths[id(module)], name] = None
    if new := [place for place in places if place not in example.state]:
        raise NewState(new)


def dry_run(example: Example, work: Callable[[], Any], journal: Journal | None = None) -> list[Any]:
    """Gives the answer of `work`, in eager, and undoes what it did to the module and to the example's tensors."""
    journal = journal or Journal()
    try:
        result = run_and_undo(example, work, journal)
    finally:
        keep_others_changes(journal, example, work)
    if journal.refusal:
        raise NeedsEagerError(journal.refusal)
    return result


def keep_others_changes(journal: Journal, example: Example, work: Callable[[], Any]) -> None:
    """Another thread may have made some of the changes that were undone. Those that a second run lacks are its."""
    state = {(id(module), name) for path, name in example.state for module in module_at(example.module, path)}
    unknown = [change for change in journal.changes if (id(change.module), change.attribute) not in state]
    if unknown and journal.has_company:
        second = Journal(keeps_tallies=False)
        with suppress(Exception):
            run_and_undo(example, work, second)
        repeated = {change.where for change in second.changes}
        for change in unknown:
            if change.where not in repeated:
                change.put(change.after)
                journal.changes.remove(change)


def run_and_undo(example: Example, work: Callable[[], Any], journal: Journal) -> list[Any]:
    def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in written_by(op, args, kwargs):
            journal.before_write(tensor)
        return op(*args, **kwargs)

    def answer() -> list[Any]:
        with operators_through(run):
            result = work()
        return answer_of((result, read_state(example.module, example.state)), journal)

    journal.storages |= {storage_of(leaf) for leaf in example.leaves if isinstance(leaf, Tensor)}
    return journal.run(answer, example.generator)


def answer_of(outcome: Any, journal: Journal) -> list[Any]:
    values = map(journal.as_it_is_now, leaves_of(outcome))
    return [value.detach() if isinstance(value, Tensor) else value_of(value) for value in values]
