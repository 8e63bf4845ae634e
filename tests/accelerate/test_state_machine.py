"""Random edits, calls, saves and switches, done to a module and to its accelerated copy, which must stay alike."""

import copy
import io
import pickle
import warnings
from types import SimpleNamespace

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from torch import nn

import stillrun
from accelerated import assert_same, pair_of

WIDTH = 6
GAINS = [1.0]


class Subject(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.activation = nn.Linear(WIDTH, WIDTH), nn.Tanh()
        self.adapters = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH, bias=False) for name in "ab"})
        self.active, self.config = ["a"], SimpleNamespace(scale=1.0, remembers=False)
        self.memory, self.steps = torch.zeros(WIDTH), 0
        self.register_buffer("seen", torch.zeros(()))
        self.eval()

    def forward(self, x, flip=False):
        y = self.base(x) + sum(self.adapters[name](x) for name in self.active)
        y = self.activation(y * self.config.scale * GAINS[0])
        if self.config.remembers:
            self.memory, self.steps = 0.5 * self.memory + y.mean(0), self.steps + 1
            self.seen.add_(x.shape[0])
        return (-y if flip else y) + self.memory * (self.steps % 2) + self.seen / 100


def through_a_file(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)


EDITS = [
    lambda model: model.base.weight.data.mul_(0.9),
    lambda model: model.base.bias.add_(0.1),
    lambda model: model.adapters["b"].weight.detach().numpy().__imul__(-1),
    lambda model: setattr(model.base.weight, "data", torch.randn(WIDTH, WIDTH)),
    lambda model: setattr(model.adapters["a"], "weight", model.base.weight),
    lambda model: setattr(model, "base", nn.Linear(WIDTH, WIDTH).eval()),
    lambda model: model.load_state_dict(Subject().state_dict()),
    lambda model: model.double().float(),
    lambda model: model.share_memory(),
    through_a_file,
    lambda model: setattr(model, "active", ["a"]),
    lambda model: setattr(model, "active", ["b"]),
    lambda model: model.active.clear(),
    lambda model: setattr(model.config, "scale", 1.5 - model.config.scale),
    lambda model: setattr(model.config, "remembers", not model.config.remembers),
    lambda model: setattr(model, "activation", nn.Sigmoid().eval()),
    lambda model: setattr(model.activation, "forward", torch.sin),
    lambda model: setattr(model, "memory", torch.ones(WIDTH)),
    lambda model: setattr(model, "steps", 0),
    lambda model: model.seen.zero_(),
]


class BesideEager(RuleBasedStateMachine):
    @initialize()
    def make(self):
        torch.manual_seed(0)
        self.pair = pair_of(Subject(), strict=False)

    @rule(edit=st.sampled_from(EDITS), seed=st.integers(0, 9))
    def edit(self, edit, seed):
        for model in self.pair:
            torch.manual_seed(seed)
            edit(model)

    @rule(gain=st.sampled_from([1.0, 2.0]))
    def set_a_global(self, gain):
        GAINS[0] = gain

    @rule(rows=st.integers(1, 4), flip=st.booleans())
    def call(self, rows, flip):
        assert_same(self.pair, torch.randn(rows, WIDTH), flip=flip)

    @rule()
    def call_badly(self):
        for model in self.pair:
            try:
                model(torch.ones(2, WIDTH + 1))
            except RuntimeError:
                continue
            raise AssertionError("it took another width")

    @rule(how=st.sampled_from([copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]))
    def go_on_with_copies(self, how):
        self.pair = tuple(map(how, self.pair))

    @rule()
    def train_once(self):
        with warnings.catch_warnings(action="ignore"):
            assert_same([model.train() for model in self.pair], torch.ones(1, WIDTH))
        for model in self.pair:
            model.eval()

    @invariant()
    def they_are_alike_and_it_runs_on_graphs(self):
        assert_same(self.pair, torch.ones(2, WIDTH))
        torch.testing.assert_close(*((one.state_dict(), one.memory, one.steps) for one in self.pair))
        assert all("training" in calls.reason for calls in stillrun.status(self.pair[0]).eager)


TestBesideEager = BesideEager.TestCase
TestBesideEager.settings = settings(
    max_examples=40, stateful_step_count=25, derandomize=True, deadline=None, database=None
)
