"""Runs a graph with its weights packed."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch._dynamo.source import is_from_unspecialized_param_buffer_source

from stillrun._backend.program import Program
from stillrun._weights.executable import Executable
from stillrun._weights.quantization import Quantization
from stillrun._weights.weight_set import WeightSet

# By their settings. Dynamo does not tell which graphs are one module's, so all share.
weight_sets: weakref.WeakValueDictionary[frozenset[tuple[str, str]], WeightSet] = weakref.WeakValueDictionary()


class Frozen:
    """Dynamo hands one graph the weights of any instance of a class, so each set of parameters has its own model."""

    def __init__(self, program: Program, inputs: Sequence[Any], settings: dict[str, str]) -> None:
        self.program = program
        own = WeightSet(settings, Quantization.of(settings, None, None))
        self.weights = weight_sets.setdefault(frozenset(settings.items()), own)
        self.places = [
            i
            for i, node in enumerate(program.inputs)
            if i not in program.written | program.viewed
            and isinstance(inputs[i], Tensor)
            and is_from_unspecialized_param_buffer_source(node._dynamo_source)
        ]
        self.parameters = [i for i in self.places if isinstance(inputs[i], nn.Parameter)]
        # By the identities of the parameters, each with those of all the weights in its last call.
        self.instances: dict[tuple[int, ...], tuple[Executable, list[int]]] = {}

    def __call__(self, *args: Any) -> Any:
        key, tensors = tuple([id(args[i]) for i in self.parameters]), [args[i] for i in self.places]
        executable, known = self.instances.get(key) or self.add_instance(key, args)
        if (identities := list(map(id, tensors))) != known:
            executable.forget_tensors()
            known[:] = identities
        return executable.current(tensors).model.forward(*args)

    def add_instance(self, key: tuple[int, ...], args: Sequence[Any]) -> tuple[Executable, list[int]]:
        program, places = self.program, self.places
        executable = Executable(
            self.weights, lambda _, packed: program.translate({places[i]: x for i, x in packed.items()}), set()
        )
        for i in self.parameters:
            weakref.finalize(args[i], forget, weakref.ref(self), key)  # Another tensor may get its id.
        return self.instances.setdefault(key, (executable, []))


def forget(owner: "weakref.ref[Frozen]", key: tuple[int, ...]) -> None:
    if frozen := owner():
        frozen.instances.pop(key, None)
