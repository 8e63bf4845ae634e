"""Compiles a plain module, by exporting it on examples."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import BaseTorchDispatchMode, _disable_current_modes

from stillrun._capture import dimensions
from stillrun._capture.examples import across_size_one, conventions_of, in_order
from stillrun._capture.exporter import export
from stillrun._capture.progress import stages
from stillrun._compat.cache_pytrees import caches_as_pytrees
from stillrun._compat.tracing import tracing
from stillrun._fx.builder import UnsupportedArithmeticError, UnsupportedError
from stillrun._fx.program import Export, compile_exports
from stillrun._model import Model
from stillrun._model.layout import Conventions
from stillrun._support.call import Call, outcome
from stillrun._support.copies import copy_module, copy_on_write
from stillrun._verify.check import check_within_rounding

ADVICE = (
    "Try stillrun.compile(model) with no examples, which scripts it, or "
    'torch.compile(model, backend="stillrun"), which runs in Python what it cannot capture.'
)


def capture_module(
    module: nn.Module,
    example: Call,
    dynamic_shapes: Any,
    settings: dict[str, str],
    packed: Mapping[str, Tensor] | None = None,
    checks: bool = True,
) -> "Capture":
    """`packed` is as for `Builder`. Without `checks`, the module itself never runs."""
    with stages() as announce, tracing(), caches_as_pytrees(), _disable_current_modes():
        example = in_order(module, example, keep_order=isinstance(dynamic_shapes, list | tuple))
        try:
            capture = Capture(module, settings, announce, packed, checks)
            capture.add(example, dynamic_shapes)
        except Exception as error:
            cause = str(error).strip().partition("\n\n")[0].removeprefix("stillrun: ")
            if isinstance(error, GuardOnDataDependentSymNode):
                cause += "\nWrite control flow that depends on data with torch.cond or torch.while_loop."
            raise RuntimeError(f"stillrun: cannot capture {type(module).__name__}: {cause}\n{ADVICE}") from error

        # Many models, and PyTorch's own layers, take another path at size 1. That path gets a graph of its own.
        for other in across_size_one(example, capture.exports[0][0]) if dynamic_shapes is None else []:
            if refuses(capture.model, other):
                with suppress(Exception):  # Then the guards go on refusing such sizes.
                    if checks:
                        outcome(copy_module(module, copy_on_write), other)
                    capture.add(other, None)
    return capture


class Capture:
    """The exports of one module, each with the example that it was made on."""

    model: Model  # of all the exports so far
    conventions: Conventions

    def __init__(
        self,
        module: nn.Module,
        settings: dict[str, str],
        announce: Callable[[str], None],
        packed: Mapping[str, Tensor] | None,
        checks: bool,
    ) -> None:
        self.packed, self.checks = packed, checks
        self.module, self.settings, self.announce = module, settings, announce
        self.tries = 0
        # All the exports share these tensors. An export only reads parameters, so those can be the user's own.
        self.subject = copy_module(module, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else None)
        self.exports: list[tuple[Export, Call]] = []

    def compile(self, settings: dict[str, str], packed: Mapping[str, Tensor]) -> Model:
        """Another model of the same exports."""
        return compile_exports([each for each, _ in self.exports], settings, self.conventions, packed=packed)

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
        self.announce("packing the weights")
        programs = [each for each, _ in exports]
        model = compile_exports(programs, self.settings, conventions, packed=self.packed)
        self.announce("checking against the original")
        # Our kernels round the activations of a quantised model in other places than eager.
        if self.checks and model._engine.precision() in ("int8", "int4"):
            self.check(compile_exports(programs, self.settings, conventions, exact=True), example)
        elif self.checks:
            self.check(model, example)
        self.model, self.exports, self.conventions = model, exports, conventions

    def check(self, model: Model, example: Call) -> None:
        """The second call shows state that the export did not see."""
        with suppress(AssertionError):
            check_within_rounding(model, copy_module(self.module, copy_on_write).__call__, [example, example])
            return
        # A model that rounds or compares can make much of the last bit of a sum. ATen's own operators have eager's.
        try:
            check_within_rounding(without_plans(copy.deepcopy(model)), self.module, [example, example])
        except AssertionError as difference:
            raise ValueError(
                f"called twice on the examples, the export differs from the module. {difference} An export keeps "
                "state only in buffers, sets no seed, and changes no argument other than a tensor, a list or a dict."
            ) from None


def without_plans(model: Model) -> Callable[..., Any]:
    """Under any dispatch mode, a model runs operator by operator."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with BaseTorchDispatchMode():
            return model(*args, **kwargs)

    return call


def is_hopeless(error: Exception) -> bool:
    """Whether fewer dynamic dimensions would not help."""
    is_lasting = isinstance(error, GuardOnDataDependentSymNode | UnsupportedError | MemoryError)
    return is_lasting and not isinstance(error, UnsupportedArithmeticError)


def refuses(model: Model, call: Call) -> bool:
    try:
        outcome(copy.deepcopy(model), call)
    except Exception:
        return True
    return False
