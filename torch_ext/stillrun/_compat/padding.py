"""Without gradients, `nn.TransformerEncoder` leaves the padding out by nested tensors, and gives zeros there.

An export cannot take that path, so the zeros are written into its graph.
"""

from contextlib import suppress
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn


class Probed(Exception):
    """Ends a call at the first layer."""


def zero_padding_as_eager_does(module: nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, nn.TransformerEncoder) and takes_nested_tensors(part):
            add_zeros(part)


def takes_nested_tensors(encoder: nn.TransformerEncoder) -> bool:
    """PyTorch has a score of conditions for that, so the encoder is asked."""
    seen = []

    def look(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        seen.append(args[0].is_nested)
        raise Probed

    with suppress(Exception), encoder.layers[0].register_forward_pre_hook(look, prepend=True):
        weight = encoder.layers[0].get_parameter("linear1.weight")
        padding = torch.zeros(1, 2, dtype=torch.bool)
        nn.TransformerEncoder.forward(encoder, weight.new_zeros(1, 2, weight.size(1)), src_key_padding_mask=padding)
    return any(seen)


def add_zeros(encoder: nn.TransformerEncoder) -> None:
    forward = encoder.forward

    def after_last_layer(_: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        mask = kwargs.get("src_key_padding_mask")
        if mask is None or kwargs.get("src_mask") is not None or output.dim() != 3 or torch.is_autocast_enabled():
            return output
        is_token = mask == 0
        is_past_end = torch.arange(mask.size(1)) >= is_token.sum(1, keepdim=True)
        if encoder.mask_check:  # Eager takes that path only if all the padding is at the end.
            is_past_end = is_past_end & ((is_token & is_past_end).sum() == 0)
        return output.masked_fill(is_past_end.unsqueeze(-1), 0)

    @wraps(forward)
    def with_zeros(*args: Any, **kwargs: Any) -> Any:
        with encoder.layers[-1].register_forward_hook(after_last_layer, with_kwargs=True):
            return forward(*args, **kwargs)

    encoder.forward = with_zeros  # type: ignore[method-assign]
