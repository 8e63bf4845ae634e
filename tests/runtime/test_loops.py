"""Loops with stable shapes are planned once; all others still give eager's answer."""

import pytest
import torch
from torch import Tensor

from eager import check, kernels, plan_of, randn


def indexes_by_the_counter(xs: Tensor, w: Tensor):
    h = torch.zeros_like(xs[0])
    for t in range(xs.size(0)):
        h = (h @ w + xs[t]).tanh()
    return h


def walks_an_unbound_list(xs: Tensor, w: Tensor):
    h = torch.zeros_like(xs[0])
    for x in xs.unbind(0):
        h = (h @ w + x).tanh()
    return h


def writes_rows_of_a_result(xs: Tensor, w: Tensor):
    out = torch.zeros_like(xs)
    h = xs[0]
    for t in range(xs.size(0)):
        h = (h @ w + xs[t]).tanh()
        out[t] = h
    return out


def appends_to_a_list(xs: Tensor, w: Tensor):
    states: list[Tensor] = []
    h = xs[0]
    for t in range(xs.size(0)):
        h = (h @ w + xs[t]).tanh()
        states.append(h)
    return torch.stack(states, 1)


def swaps_its_carried_values(xs: Tensor, w: Tensor):
    a, b = xs[0] * 2, xs[0] + 1
    for t in range(xs.size(0)):
        a, b = b, (a @ w + xs[t]).tanh()
    return a - b


def returns_its_list(xs: Tensor, w: Tensor):
    return [(xs[t] @ w).tanh() for t in range(xs.size(0))]


def runs_backwards(xs: Tensor, w: Tensor):
    h = xs[-1]
    for t in range(xs.size(0) - 1, -1, -1):
        h = (h @ w + xs[t]).tanh()
    return h


def uses_the_counter_as_a_number(xs: Tensor, w: Tensor):
    h = xs[0]
    for t in range(xs.size(0)):
        h = (h @ w).tanh() * t + (1.0 if t % 3 == 0 else -1.0)
        h = h / (t + 1)
    return h


def reads_the_previous_row(xs: Tensor, w: Tensor):
    for t in range(1, xs.size(0)):
        xs[t] += (xs[t - 1] @ w).tanh()
    return xs


def grows_each_trip(xs: Tensor, w: Tensor):
    h = xs[0]
    for t in range(xs.size(0)):
        h = torch.cat([h, xs[t] @ w])
    return h


def changes_dtype_on_the_first_trip(xs: Tensor, w: Tensor):
    h = torch.zeros(1, dtype=torch.int64)
    for t in range(xs.size(0)):
        h = h + xs[t] @ w
    return h


def nests(xs: Tensor, w: Tensor):
    h = xs[0, 0]
    for t in range(xs.size(0)):
        for row in range(xs.size(1)):
            h = (h @ w + xs[t, row]).tanh()
    return h


def keeps_a_view_of_the_last_row(xs: Tensor, w: Tensor):
    last = w[0]
    for t in range(xs.size(0)):
        last = xs[t][0]
    return last


STABLE = [indexes_by_the_counter, walks_an_unbound_list, writes_rows_of_a_result, appends_to_a_list]
OTHERS = [
    swaps_its_carried_values,
    returns_its_list,
    runs_backwards,
    uses_the_counter_as_a_number,
    reads_the_previous_row,
    grows_each_trip,
    changes_dtype_on_the_first_trip,
    nests,
    keeps_a_view_of_the_last_row,
]


@pytest.mark.parametrize("model", STABLE)
def test_the_plan_does_not_grow_with_the_trips(model):
    short = plan_of(model, [(6, 2, 3), (3, 3)], [(2, 1, 2), (2, 2)])
    calls = [(torch.randn(40, 2, 3), torch.randn(3, 3) / 4)]
    long = check(model, calls).explain(*calls[0])
    assert len(long.steps) == len(short.steps)
    assert kernels(long).count("loop") == kernels(long).count("end_loop") == 1
    assert long.fallback_ops == []


@pytest.mark.parametrize("model", STABLE + OTHERS)
def test_any_number_of_trips_matches_eager(model):
    check(model, [(torch.randn(trips, 5, 9), torch.randn(9, 9) / 4) for trips in (7, 1, 3, 4, 5, 12, 7)], debug=True)


def test_an_index_that_leaves_the_tensor_on_a_late_trip_raises_after_the_earlier_writes():
    def model(xs, total, trips: int):
        for t in range(trips):
            total += xs[t]
        return total * 2

    check(model, [(*randn((6, 3), (3,)), trips) for trips in (6, 9, 6)], may_raise=True)


def test_a_loop_may_stop_on_data():
    def model(x):
        halvings = 0
        while bool(x.abs().max() > 1):
            x = x * 0.5
            halvings += 1
        return x, halvings

    check(model, [(torch.randn(9) * scale,) for scale in (1000, 0.01, 20, 1000)])
