"""Spares an export the symbolic reasoning that cannot change its graph. Other threads' traces are left as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any
from unittest.mock import patch

import torch
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.passes.shape_prop import _extract_tensor_metadata


@contextmanager
def less_reasoning() -> Iterator[None]:
    thread, guard_or = get_ident(), symbolic_shapes._guard_or

    def note_metadata(tensor: torch.Tensor) -> Any:
        """Nothing reads a node's memory format, and proving it takes half of a convolutional network's export."""
        return _extract_tensor_metadata(tensor, include_contiguity=get_ident() != thread)

    def prove_or(claim: Any, default: bool) -> bool:
        """A proof can only confirm what holds for the example. If that is the default too, none is needed."""
        is_oblivious = get_ident() == thread and torch.fx.experimental._config.backed_size_oblivious
        if is_oblivious and isinstance(claim, torch.SymBool) and claim.node._hint is default:
            return default
        return guard_or(claim, default)

    with (
        patch.object(proxy_tensor, "_extract_tensor_metadata", note_metadata),
        patch.object(symbolic_shapes, "_guard_or", prove_or),
    ):
        yield
