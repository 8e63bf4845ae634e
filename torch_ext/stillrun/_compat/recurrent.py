"""Keeps the length of a sequence dynamic in the export of a recurrent layer, which would otherwise be unrolled."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.export import _patches


@contextmanager
def any_number_of_steps() -> Iterator[None]:
    """For `nn.LSTM` and `nn.GRU`. An operator remembers which kernel it used last, and the patches do not tell it."""

    def forget() -> None:
        for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            op._dispatch_cache.clear()

    forget()
    try:
        with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
            yield
    finally:
        forget()
