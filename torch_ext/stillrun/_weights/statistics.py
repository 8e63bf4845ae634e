"""Watches what goes into each product and convolution of a model."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stillrun._compat.dispatch import operators_through
from stillrun._model import Model
from stillrun._support.call import Call, outcome

SAMPLED_ROWS = 1024

# By operator: the places of the input and of the weight, and the weight's axis of outputs.
PRODUCTS = {"linear": (0, 1, 0), "mm": (0, 1, 1), "matmul": (0, 1, 1), "addmm": (1, 2, 1)}
CONVOLUTIONS = ("convolution", "_convolution", "conv1d", "conv2d")


class Layer:
    """A weight, and its inputs by column: for a convolution, by channel."""

    def __init__(self, weight: Tensor, axis: int, groups: int, width: int) -> None:
        self.weight, self.axis, self.groups = weight, axis, groups
        self.is_convolution = weight.dim() > 2
        self.low, self.high, self.total = torch.zeros(3, width, dtype=torch.float32)
        self.count = 0
        self.rows = self.low.new_empty(0, width)  # an even sample of them all
        self.lots = torch.empty(0)
        self.generator = torch.Generator().manual_seed(0)
        # Over [group, output, input, tap]. The weight itself can be read only while the model runs.
        by_output = weight.detach().movedim(axis, 0)
        self.values = by_output.reshape(groups, len(by_output) // groups, width // groups, -1).clone()

    def add(self, rows: Tensor) -> None:
        if not rows.sum().isfinite():
            raise ValueError("stillrun: a calibration input gives NaN or infinity inside the model")
        low, high = rows.aminmax(dim=0)
        self.low, self.high = self.low.minimum(low), self.high.maximum(high)
        self.total, self.count = self.total + rows.sum(0), self.count + len(rows)
        lots = torch.cat([self.lots, torch.rand(len(rows), generator=self.generator)])
        self.lots, drawn = lots.topk(min(SAMPLED_ROWS, len(lots)))
        is_old = drawn < len(self.rows)
        self.lots = torch.cat([self.lots[is_old], self.lots[~is_old]])
        self.rows = torch.cat([self.rows[drawn[is_old]], rows[drawn[~is_old] - len(self.rows)]])


class Observer:
    """Under a dispatch mode a model runs operator by operator."""

    def __init__(self) -> None:
        self.layers: dict[tuple[Any, ...], Layer] = {}

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name in PRODUCTS:
            x, weight, axis = args[PRODUCTS[name][0]], args[PRODUCTS[name][1]], PRODUCTS[name][2]
            if weight.dim() == 2:
                self.add(weight, axis, 1, x)
        elif name in CONVOLUTIONS and args[1].dim() <= 4 and not (name.endswith("convolution") and args[6]):
            x, weight = args[0].movedim(1 - args[1].dim(), -1), args[1]
            self.add(weight, 0, x.shape[-1] // weight.shape[1], x)
        return result

    def add(self, weight: Tensor, axis: int, groups: int, x: Tensor) -> None:
        if x.numel() and weight.numel() and weight.is_floating_point():
            storage = weight.untyped_storage()._cdata
            key = (storage, weight.storage_offset(), weight.shape[axis], weight.stride(axis), x.shape[-1], groups)
            if key not in self.layers:
                self.layers[key] = Layer(weight, axis, groups, x.shape[-1])
            self.layers[key].add(x.reshape(-1, x.shape[-1]).float())


def observe(model: Model, calls: Sequence[Call]) -> list[Layer]:
    subject, observer = copy.deepcopy(model), Observer()

    def watched(*args: Any, **kwargs: Any) -> Any:
        with operators_through(observer.run):
            return subject(*args, **kwargs)

    for call in calls:
        outcome(watched, call)
    return list(observer.layers.values())
