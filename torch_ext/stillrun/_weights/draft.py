"""What every way of capturing gives, and every model is built from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from stillrun import _C
from stillrun._model import Model
from stillrun._model.layout import NAMES, Layout
from stillrun._model.options import without_precision


@dataclass(frozen=True)
class Draft:
    """A program whose weights are yet to be packed and rounded."""

    source: _C.Program | _C.Engine  # An engine stands for its program.
    layout: Layout | None = None
    specs: Sequence[_C.QuantSpec] = ()  # for the weights that came quantised
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # by the program's attributes
    names: Sequence[tuple[str, Tensor]] = ()  # The same, by their names in the original. A tied weight has several.
    defaults: Mapping[str, str] = field(default_factory=dict)  # for settings that are not given

    @staticmethod
    def of(model: Model) -> "Draft":
        """The elements of its tensors must not be read."""
        tensors = dict(model._engine.tensors())
        names = next(iter(model._engine.attribute(NAMES)), [(own, own) for own in tensors])
        return Draft(model._engine, model._layout, (), tensors, [(name, tensors[own]) for own, name in names])

    def build(self, settings: dict[str, str], specs: Sequence[_C.QuantSpec] = ()) -> Model:
        """Each weight follows its spec, or else the precision among the settings."""
        if isinstance(self.source, _C.Engine):
            return Model(self.source.rebuilt(settings, specs), self.layout)
        return Model(
            _C.Engine.from_program(self.source, {**self.defaults, **settings}, [*self.specs, *specs]), self.layout
        )

    def reference(self, settings: dict[str, str]) -> Model:
        """A model that runs on ATen's operators alone, and reads the weights where they lie."""
        if isinstance(self.source, _C.Engine):
            return Model(self.source.reference(), self.layout)
        return Model(_C.Engine.on_aten(self.source, without_precision(settings)), self.layout)

    def unrounded(self, settings: dict[str, str]) -> Model:
        """What a precision is measured against. It packs nothing, unless the weights came quantised."""
        return self.build(without_precision(settings)) if self.specs else self.reference(settings)
