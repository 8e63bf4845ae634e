"""A view pickles with its whole storage, and the layers of an accelerated cache hold views of one large buffer."""

from typing import Any

from torch import Tensor


def pickle_views_alone(layer_class: Any) -> None:
    def state_of(layer: Any) -> dict[str, Any]:
        return {name: value.clone() if is_small_view(value) else value for name, value in vars(layer).items()}

    if "__getstate__" not in vars(layer_class):
        layer_class.__getstate__ = state_of


def is_small_view(value: Any) -> bool:
    return type(value) is Tensor and not value.requires_grad and 2 * value.nbytes < value.untyped_storage().nbytes()
