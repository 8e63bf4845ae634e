"""Without gradients, `nn.TransformerEncoder` leaves the padding out by nested tensors, and gives zeros there.

No capture can take that path, so the zeros are written into its graph.
"""

import copy
import inspect
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from stillrun._compat.threads import patched


class Probed(Exception):
    """Ends a call at the first layer."""


def zeros_at_the_padding(module: nn.Module) -> AbstractContextManager[None]:
    """For a capture of the module on this thread. The encoders are asked at once, before any tracer is on."""
    encoders = [part for part in module.modules() if isinstance(part, nn.TransformerEncoder)]
    nesting = set(filter(takes_nested_tensors, encoders))

    def forward(original: Any, encoder: nn.TransformerEncoder, /, *args: Any, **kwargs: Any) -> Any:
        output = original(encoder, *args, **kwargs)
        given = inspect.signature(original).bind(encoder, *args, **kwargs).arguments
        mask = given.get("src_key_padding_mask")
        is_dense = mask is None or given.get("mask") is not None or output.dim() != 3 or torch.is_autocast_enabled()
        return (
            output if is_dense or encoder not in nesting else with_zeros(encoder, output, given["src_key_padding_mask"])
        )

    return patched(nn.TransformerEncoder, "forward", forward) if nesting else nullcontext()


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


def with_zeros(encoder: nn.TransformerEncoder, output: Tensor, mask: Tensor) -> Tensor:
    is_token = mask == 0
    is_past_end = torch.arange(mask.size(1)) >= is_token.sum(1, keepdim=True)
    if encoder.mask_check:  # Eager takes that path only if all the padding is at the end.
        is_past_end = is_past_end & ((is_token & is_past_end).sum() == 0)
    if encoder.norm is None:
        return output.masked_fill(is_past_end.unsqueeze(-1), 0)
    return torch.where(is_past_end.unsqueeze(-1), encoder.norm(output.new_zeros(1, 1, output.size(2))), output)
