"""Without gradients, `nn.TransformerEncoder` leaves the padding out by nested tensors, and gives zeros there.

No capture can take that path, so the zeros are written into its graph.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn


class Probed(Exception):
    """Ends a call at the first layer."""


def forwards_with_zeros(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """What a capture calls in place of the `forward` of each such encoder, by the encoder's identity."""
    encoders = (part for part in module.modules() if isinstance(part, nn.TransformerEncoder))
    return {id(encoder): with_zeros(encoder) for encoder in encoders if takes_nested_tensors(encoder)}


def takes_nested_tensors(encoder: nn.TransformerEncoder) -> bool:
    """PyTorch has a score of conditions for that, so a copy of the encoder is asked."""
    seen = []

    def look(source: Tensor, **_: Any) -> None:
        seen.append(source.is_nested)
        raise Probed

    with suppress(Exception):
        probe, layer = copy.copy(encoder), copy.copy(encoder.layers[0])
        vars(layer)["forward"] = look
        vars(probe)["layers"] = [layer]
        weight = layer.get_parameter("linear1.weight")
        source, padding = torch.zeros(1, 2, weight.size(1), dtype=weight.dtype), torch.zeros(1, 2, dtype=torch.bool)
        nn.TransformerEncoder.forward(probe, source, src_key_padding_mask=padding)
    return any(seen)


def with_zeros(encoder: nn.TransformerEncoder) -> Callable[..., Any]:
    forward, signature = encoder.forward, inspect.signature(nn.TransformerEncoder.forward)

    @wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        output, given = forward(*args, **kwargs), signature.bind(encoder, *args, **kwargs).arguments
        mask = given.get("src_key_padding_mask")
        if mask is None or given.get("mask") is not None or output.dim() != 3 or torch.is_autocast_enabled():
            return output
        is_token = mask == 0
        is_past_end = torch.arange(mask.size(1)) >= is_token.sum(1, keepdim=True)
        if encoder.mask_check:  # Eager takes that path only if all the padding is at the end.
            is_past_end = is_past_end & ((is_token & is_past_end).sum() == 0)
        if encoder.norm is None:
            return output.masked_fill(is_past_end.unsqueeze(-1), 0)
        return torch.where(is_past_end.unsqueeze(-1), encoder.norm(output.new_zeros(1, 1, output.size(2))), output)

    return call
