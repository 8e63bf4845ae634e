"""sentence-transformers 6 asks whether a batch is padded on the left before it leaves a prompt out of the pooling.

Export cannot follow that branch, and one expression serves both sides.
"""

import torch
from torch import Tensor, nn

METHOD = "_exclude_prompt_from_mask"


def pool_without_branches(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, METHOD):
            setattr(module, METHOD, after_prompt)


def after_prompt(mask: Tensor, prompt_length: int) -> Tensor:
    return mask * (torch.cumsum(mask, 1) > prompt_length)
