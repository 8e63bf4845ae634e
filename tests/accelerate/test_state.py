"""What `forward` leaves behind is carried by its graph, or else the call runs in eager and says why, once."""

import copy
import itertools
import random
import time
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import stillrun
from accelerated import Calls, assert_same, graph_calls, pair_of, recordings
from stillrun._trees.flat import leaves_of


def stream(self, x):
    self.state = torch.tanh(x + self.state)
    return self.state


def count(self, x):
    self.state += 1
    return x * self.state if self.state % 3 else -x


def total(self, x):
    self.state = 0.9 * self.state + x.sum().item()
    return x + self.state


def start_lazily(self, x):
    self.state = x if self.state is None else self.state + x
    return self.state * 2


def only_write(self, x):
    self.state = {"shares": x.softmax(1), "shape": x.shape}
    return x + 1


def grow(self, x):
    self.state = torch.cat([self.state, x])
    return self.state.mean(0)


def window(self, x):
    self.state.append(x)
    return torch.stack(list(self.state)).sum(0)


def nested(self, x):
    self.state.layers[0] = self.state.layers[0] + x
    self.state.steps += 1
    return self.state.layers[0] / self.state.steps


def in_place(self, x):
    return x + self.state.mul_(0.5).add_(x)


def ring(self, x):
    rows, place = self.state
    rows[place % 3] = x[0]
    self.state = rows, place + 1
    return rows.sum(0)


def before_a_branch(self, x):
    self.state.add_(1)
    return x + self.state if x.sum() > 0 else x - self.state


STATEFUL = {
    stream: torch.zeros(2, 4),
    count: 0,
    total: 0.0,
    start_lazily: None,
    only_write: None,
    grow: torch.zeros(1, 4),
    window: deque(maxlen=3),
    nested: SimpleNamespace(layers=[torch.zeros(4)], steps=0),
    in_place: torch.zeros(2, 4),
    ring: (torch.zeros(3, 4), 0),
    before_a_branch: torch.zeros(()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", STATEFUL, ids=lambda function: function.__name__)
def test_state_is_carried(function, mode):
    pair = pair_of(nn.Sequential(nn.Linear(4, 4), Calls(function, state=copy.deepcopy(STATEFUL[function]))).eval())
    with mode():
        for step in range(40):
            assert_same(pair, torch.randn(2, 4) * bool(step))
            torch.testing.assert_close(*(list(leaves_of(model[1].state)) for model in pair), rtol=1e-4, atol=1e-4)
            assert type(pair[0][1].state) is type(pair[1][1].state)
            for model in pair if step == 20 else ():
                model[1].state = copy.deepcopy(STATEFUL[function])
    assert len(stillrun.status(pair[0]).graphs) <= 4


@pytest.mark.parametrize("function", [stream, in_place, grow])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_buffer_stays_one(function, persistent):
    (model := Calls(function)).register_buffer("state", torch.zeros(2, 4), persistent)
    pair = pair_of(model)
    for x in torch.randn(3, 2, 4):
        assert_same(pair, x)
        torch.testing.assert_close(*((one.state_dict(), dict(one.named_buffers())) for one in pair))


@dataclass
class Memory:
    rows: list
    last: torch.Tensor | None = None


def test_edits_of_arguments_reach_the_caller():
    def remember(_, x, memory, found):
        memory.rows[0], memory.last, found["sum"] = memory.rows[0] + x, x, x.add_(1).sum()
        return memory

    outcomes = []
    for model in pair_of(Calls(remember)):
        memory, found, x = Memory(rows := [torch.zeros(4)]), {}, torch.ones(4)
        assert all(model(x, memory, found) is memory for _ in range(3)) and memory.rows is rows and memory.last is x
        outcomes.append((x, rows, found))
    torch.testing.assert_close(*outcomes)


def test_a_guard_that_fails_halfway_leaves_the_arguments_alone():
    pair = pair_of(Calls(lambda _, x: x.add_(1) * (2 if x.sum() > 0 else 3) + (x.shape[0] > 2)))
    for rows, value in [(2, 1.0), (2, -5.0), (3, 1.0), (2, 1.0), (3, -5.0), (2, -5.0)]:
        assert_same(pair, torch.full((rows, 4), value))


def test_random_numbers_of_torch_are_eagers():
    fast, model = pair_of(Calls(lambda _, x: x + torch.rand_like(x)))
    for _ in range(2):
        answers = [(torch.manual_seed(1), one(torch.ones(4)), one(torch.ones(4)))[1:] for one in (fast, model)]
        torch.testing.assert_close(*answers)


STEPS, FEATURES, CALLS, RANDOM = 0, [], {"forward": 0}, np.random.default_rng(0)


def use_a_global(_, x):
    global STEPS
    STEPS += 1
    return x * STEPS


def collect(_, x):
    FEATURES.append(x + 1)
    return x


def start_over():
    global STEPS, RANDOM
    STEPS, RANDOM = 0, np.random.default_rng(0)
    FEATURES.clear(), random.seed(0), np.random.seed(0)


@pytest.mark.parametrize(
    ("function", "state", "reason"),
    [
        (lambda _, x: x * random.random(), None, "Python's random"),
        (lambda self, x: x * self.state.random(), random.Random(0), "Python's random"),
        (lambda _, x: x * np.random.rand(), None, "NumPy's random"),
        (lambda _, x: x * RANDOM.random(), None, "NumPy's random"),
        (lambda self, x: x * torch.rand(4, generator=self.state), torch.Generator(), "Generator of its own"),
        (lambda _, x: (torch.manual_seed(3), x * torch.rand(4))[1], None, "manual_seed"),
        (lambda self, x: x * next(self.state), itertools.count(), "count, whose state"),
        (lambda self, x: x * torch.from_numpy(self.state).add_(1), np.zeros(4), "writes to the array"),
        (lambda _, x: x * (time.time() > 0), None, "the clock"),
        (use_a_global, None, "changes 'STEPS'"),
        (collect, None, "changes 'FEATURES'"),
    ],
)
def test_what_cannot_be_carried_runs_in_eager(function, state, reason):
    def answers(model):
        start_over()
        return [model(torch.ones(4)) for _ in range(8)], list(FEATURES)

    fast, model = pair_of(Calls(function, state=state), strict=False)
    with pytest.warns(UserWarning, match=reason) as caught, recordings() as made:
        got = answers(fast)
    torch.testing.assert_close(got, answers(model))
    assert len(caught) == 1 and len(made) <= 3


def test_a_list_that_keeps_growing_ends_in_eager():
    pair = pair_of(Calls(window, state=[]), strict=False)
    with pytest.warns(UserWarning, match="keeps changing") as caught:
        for x in torch.randn(40, 4):
            assert_same(pair, x)
    assert len(caught) == 1 and len(pair[0].state) == 40


def test_a_tally_of_calls_is_no_state():
    runs, shapes = 0, []

    def tally(_, x):
        nonlocal runs
        runs += 1
        CALLS["forward"] += 1
        shapes.append(x.shape)
        return x + 1

    fast = stillrun.accelerate(Calls(tally), strict=True)
    with recordings() as made:
        for rows in range(1, 9):
            assert torch.equal(fast(torch.zeros(rows)), torch.ones(rows))
    assert len(made) == 1 and runs == 2 and graph_calls(fast) >= 8


@pytest.mark.parametrize("function", [stream, count, total, nested], ids=lambda function: function.__name__)
def test_compile_refuses_state_that_an_export_would_freeze(function):
    with pytest.raises(RuntimeError, match="depends on 'state', which each call changes"):
        stillrun.compile(Calls(function, state=copy.deepcopy(STATEFUL[function])), torch.zeros(2, 4))


def test_compile_refuses_pythons_random_and_takes_what_is_only_written():
    x = torch.randn(2, 4)
    with pytest.raises(RuntimeError, match="Python's random"):
        stillrun.compile(Calls(lambda _, x: -x if random.random() < 0.01 else x), x)
    assert torch.equal(stillrun.compile(Calls(only_write, state=None), x)(x), x + 1)
