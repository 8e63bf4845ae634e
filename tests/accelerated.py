"""What the tests of `accelerate` share."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import nn

import stillrun
from stillrun._accelerate import checks


class Calls(nn.Module):
    """A module whose `forward` is a function that takes the module first."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def pair_of(model, **options):
    """An accelerated copy, which may not run in eager, and the model."""
    return stillrun.accelerate(copy.deepcopy(model), **{"strict": True} | options), model


def graph_calls(model):
    return sum(graph.model.stats().calls for graph in stillrun.status(model).graphs)


def assert_same(pair, *args, **kwargs):
    """Each gets its own copy of the arguments, and must leave it as the other does."""
    outcomes = []
    for model in pair:
        own_args, own_kwargs = copy.deepcopy((args, kwargs))
        outcomes.append((model(*own_args, **own_kwargs), own_args, own_kwargs))
    torch.testing.assert_close(*outcomes, equal_nan=True)


@contextmanager
def recordings():
    """Gives a list that grows with each."""
    with patch.object(checks, "record", wraps=checks.record) as record:
        yield record.call_args_list
