"""Captures a plain module for all sizes, by exporting it on examples."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

from stillrun._capture import dimensions
from stillrun._capture.examples import across_size_one, conventions_of, in_order, ones_of, resized
from stillrun._capture.exporter import export
from stillrun._capture.hidden_state import refuse_hidden_state
from stillrun._capture.paths import path_of
from stillrun._capture.progress import stages
from stillrun._compat.cache_pytrees import caches_as_pytrees
from stillrun._compat.threads import without_collector
from stillrun._compat.tracing import tracing
from stillrun._fx.builder import UnsupportedArithmeticError, UnsupportedError
from stillrun._fx.program import Export, translate_exports
from stillrun._model import Model
from stillrun._model.layout import Conventions
from stillrun._support.call import Call, outcome
from stillrun._support.copies import copy_module, copy_on_write
from stillrun._support.errors import is_out_of_memory
from stillrun._verify.check import check_within_rounding
from stillrun._weights.draft import Draft

ADVICE = (
    "Try stillrun.compile(model) with no examples, which scripts it, or "
    'torch.compile(model, backend="stillrun"), which runs in Python what it cannot capture.'
)


def capture_module(module: nn.Module, example: Call, dynamic_shapes: Any, settings: dict[str, str]) -> Draft:
    """Gives a program that agrees with the module on the example, and takes as many other sizes as it can."""
    with stages() as announce, tracing(), caches_as_pytrees(), _disable_current_modes(), without_collector():
        example = in_order(module, example, keep_order=isinstance(dynamic_shapes, list | tuple))
        try:
            refuse_hidden_state(module, example)
            capture = Capture(module, settings, announce)
            if dynamic_shapes is None:
                capture.add_all_sizes(example)
            else:
                capture.add(example, dynamic_shapes)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n\n")[0].removeprefix("stillrun: ")
            if isinstance(error, GuardOnDataDependentSymNode):
                cause += "\nWrite control flow that depends on data with torch.cond or torch.while_loop."
            raise RuntimeError(f"stillrun: cannot capture {type(module).__name__}: {cause}\n{ADVICE}") from error
        exports = [each for each, _ in capture.exports]
        return translate_exports(exports, capture.conventions, exact=settings.get("linear") == "blas")


class Capture:
    """The exports of one module, each with the example that it was made on."""

    model: Model  # of all the exports so far, on ATen alone
    conventions: Conventions

    def __init__(self, module: nn.Module, settings: dict[str, str], announce: Callable[[str], None]) -> None:
        self.module, self.settings, self.announce = module, settings, announce
        self.tries = 0
        # All the exports share these tensors. An export only reads parameters, so those can be the user's own.
        self.subject = copy_module(module, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else None)
        self.exports: list[tuple[Export, Call]] = []

    def add_all_sizes(self, example: Call) -> None:
        """Many models, and PyTorch's own layers, take another path at size 1. That path gets a graph of its own."""
        first = example
        if any(x.shape[:1] == (1,) for x in example.tensors()) and self.eager_takes(wider := resized(example, 0, 1)):
            with suppress(Exception):  # An export on a batch of two often serves one too, and seldom the other way.
                self.add(wider, None)
                first = wider
        if first is example:
            self.add(example, None)
        others = across_size_one(first, self.exports[0][0])
        refused = [other for other in others if refuses(self.model, other) and self.eager_takes(other)]
        self.try_to_admit(first, refused)
        if first is not example and refuses(self.model, example):
            self.add(example, None)
        elif first is not example:
            self.check(self.model, example)
        for other in (other for other in refused if refuses(self.model, other)):
            with suppress(Exception):  # Then the guards go on refusing such sizes.
                self.add(other, None)
                self.try_to_admit(other, [later for later in refused if refuses(self.model, later)])

    def try_to_admit(self, base: Call, others: Sequence[Call]) -> None:
        """Lets the export on `base` take those calls for which the model's own code does the same.

        Most guards against size 1 come from PyTorch's reasoning about strides, and say nothing of the graph.
        """
        if not others:
            return
        with suppress(Exception):
            copied = copy_module(self.module, copy_on_write)
            path = path_of(copied, base)
            alike = [other for other in others if path_of(copied, other) == path]
            ones = {one for call in (base, *alike) for one in ones_of(call)}
            if alike and sum(ones_of(other) <= ones for other in others) == len(alike):
                exports = [(copy.copy(export), call) for export, call in self.exports]
                next(export for export, call in exports if call is base).admitted_ones = ones
                draft = translate_exports([export for export, _ in exports], self.conventions, exact=True)
                check_within_rounding(model := draft.reference(self.settings), copied.__call__, list(alike))
                self.model, self.exports = model, exports

    def eager_takes(self, call: Call) -> bool:
        return not raises(copy_module(self.module, copy_on_write), call)

    def add(self, example: Call, dynamic_shapes: Any) -> None:
        earlier, errors = self.exports, []

        def works(shapes: Any, admits_size_one: bool) -> bool:
            try:
                self.try_to_add(earlier, example, shapes, admits_size_one)
            except Exception as error:
                if self.exports is earlier and is_hopeless(error):
                    raise
                errors.append(error)
                return False
            return True

        if dynamic_shapes is None:
            tensors = example.tensors()
            dimensions.search(tensors, lambda choice: works(choice.dynamic_shapes(tensors), choice.admits_size_one))
        elif not works(dynamic_shapes, admits_size_one=True):
            works(dynamic_shapes, admits_size_one=False)
        if self.exports is earlier:
            raise errors[-1]

    def try_to_add(
        self, earlier: list[tuple[Export, Call]], example: Call, dynamic_shapes: Any, admits_size_one: bool
    ) -> None:
        self.tries += 1
        self.announce(f"exporting {'for another size' if earlier else 'the model'}, try {self.tries}")
        new, edited = export(self.subject, example, dynamic_shapes, admits_size_one)
        exports = [*earlier, (new, example)]
        exports.sort(key=lambda pair: sum(tensor.numel() for tensor in pair[1].tensors()))  # the most general last
        conventions = replace(conventions_of(self.module, example), edited=edited)
        self.announce("checking against the original")
        model = translate_exports([each for each, _ in exports], conventions, exact=True).reference(self.settings)
        self.check(model, example)
        self.model, self.exports, self.conventions = model, exports, conventions

    def check(self, model: Model, example: Call) -> None:
        try:  # The second call shows state that the export did not see.
            check_within_rounding(model, copy_module(self.module, copy_on_write).__call__, [example, example])
        except AssertionError as difference:
            raise ValueError(
                f"called twice on the examples, the export differs from the module. {difference} An export keeps "
                "state only in buffers, sets no seed, and changes no argument other than a tensor, a list or a dict."
            ) from None


def is_hopeless(error: Exception) -> bool:
    """Whether fewer dynamic dimensions would not help."""
    is_lasting = isinstance(error, GuardOnDataDependentSymNode | UnsupportedError) or is_out_of_memory(error)
    return is_lasting and not isinstance(error, UnsupportedArithmeticError)


def refuses(model: Model, call: Call) -> bool:
    return raises(copy.deepcopy(model), call)


def raises(model: nn.Module, call: Call) -> bool:
    try:
        outcome(model, call)
    except Exception:
        return True
    return False
