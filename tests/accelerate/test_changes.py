"""An accelerated module answers as eager would now, whatever has been done to it since its graphs were made."""

import copy
import sys
import weakref
from collections import deque
from functools import partial
from types import MethodType, SimpleNamespace

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from torch import nn

import stillrun
from accelerated import Calls, assert_same, graph_calls, pair_of, recordings
from narrow import error, mlp, precisions

X = torch.randn(3, 8)
SCALE, SETTINGS = 2.0, {"scales": [2.0]}


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


def step(model, **options):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.1, **options).step()


NEW_VALUES = {
    "load_state_dict": lambda model: model.load_state_dict(layers().state_dict()),
    "assign": lambda model: model.load_state_dict(layers().state_dict(), assign=True),
    "a part": lambda model: model[2].bias[1:].add_(1),
    "through data": lambda model: model[0].weight.data.mul_(2),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(16, 8)),
    "through numpy": lambda model: model[0].weight.detach().numpy().__imul__(2),
    "a cast and back": lambda model: model.bfloat16().float(),
    "a fused optimiser": partial(step, fused=True),
    "a flat vector": lambda model: nn.utils.vector_to_parameters(torch.randn(212), model.parameters()),
    "a new layer": lambda model: model.__setitem__(2, nn.Linear(16, 4).eval()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", NEW_VALUES)
def test_new_values_show_with_no_new_capture(change, mode):
    with mode():
        pair = pair_of(layers())
        assert_same(pair, X)
        with recordings() as made:
            for seed in range(4):
                for model in pair:
                    torch.manual_seed(seed)
                    NEW_VALUES[change](model)
                assert_same(pair, X)
    assert not made and graph_calls(pair[0])


def test_only_the_changed_weight_is_packed_again():
    fast = stillrun.accelerate(mlp(), precision="int8")

    def storages():
        fast(torch.ones(2, 300))
        (graph,) = stillrun.status(fast).graphs
        return [x.untyped_storage() for _, x in graph.model._engine.tensors() if x.dim() > 1]

    before = storages()
    fast[0].weight.data.mul_(2)
    fast[2].weight.data_ptr()  # It could write, but does not.
    assert [old is new for old, new in zip(before, storages(), strict=True)] == [False, True, True]


def test_a_weight_that_keeps_changing_is_read_in_place_until_it_rests():
    pair = pair_of(layers())

    def packed_bytes():
        return stillrun.status(pair[0]).graphs[0].model.stats().weight_bytes

    assert_same(pair, X)
    before = packed_bytes()
    for _ in range(5):
        for model in pair:
            model[0].weight.data.mul_(1.1)
        assert_same(pair, X)
    assert packed_bytes() < before
    for _ in range(200):
        pair[0](X)
    assert packed_bytes() == before


def viewed_before(model, _):
    return model[0].weight.detach().numpy()


def made_from_an_array(model, _):
    model[0].weight = nn.Parameter(torch.from_numpy(array := np.ones((16, 8), np.float32)))
    return array


def mapped_and_viewed(model, path):
    safetensors.torch.save_file(model.state_dict(), path)
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    return model[0].weight.detach().numpy()


@pytest.mark.parametrize("expose", [viewed_before, made_from_an_array, mapped_and_viewed])
def test_it_follows_an_array_that_is_older_than_its_graph(expose, tmp_path):
    array = expose(model := layers(), tmp_path / "weights")
    stillrun.accelerate(model, strict=True)
    for _ in range(3):
        torch.testing.assert_close(model(X), nn.Sequential.forward(model, X))
        array *= 2


def test_a_mapped_checkpoint_is_packed_though_its_state_dict_is_held(tmp_path):
    safetensors.torch.save_file((model := layers()).state_dict(), tmp_path / "weights")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    held = model.state_dict()
    stillrun.accelerate(model, precision="int8")(X)
    assert held and precisions(stillrun.status(model).graphs[0].explain()) == ["int8"] * 2


def learn(model):
    for parameter in model.parameters():
        parameter.data.add_(0.1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_follows_another_process():
    fast, model = pair = pair_of(layers())
    assert_same(pair, X)
    fast.share_memory()
    assert_same(pair, X)
    (learner := torch.multiprocessing.get_context("fork").Process(target=learn, args=[fast])).start()
    learner.join()
    learn(model)
    assert_same(pair, X)


def test_graphs_that_are_not_called_let_go_of_old_weights():
    fast = stillrun.accelerate(layers(), strict=True)
    fast(X), fast(X[None])
    old = weakref.ref(fast[0].weight)
    fast.load_state_dict(layers().state_dict(), assign=True)
    fast(X)
    assert old() is None and len(stillrun.status(fast).graphs) == 1


def test_new_weights_are_calibrated_again():
    x = torch.randn(64, 300)
    fast, model = pair_of(mlp(), precision="int8", calibration=[x])
    for one in (fast, model):
        one[0].weight.data.mul_(0.01)
        one[0].bias.data.mul_(0.01)
    assert error(fast(x), model(x)) < 0.05


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2.0


ATTRIBUTES = {
    "number": (2.0, lambda held: held, None),
    "zero": (0.0, lambda held: torch.tensor(1.0).copysign(held), -0.0),
    "object": (SimpleNamespace(scale=2.0), lambda held: held.scale, lambda held: setattr(held, "scale", 3.0)),
    "slots": (Slotted(), lambda held: held.scale, lambda held: setattr(held, "scale", 3.0)),
    "nested": ({"a": [2.0]}, lambda held: held["a"][-1], lambda held: held["a"].append(3.0)),
    "set": ({1}, len, lambda held: held.add(2)),
    "deque": (deque([2.0]), sum, lambda held: held.append(1.0)),
    "array": (np.ones(2), lambda held: float(held.sum()), lambda held: held.fill(3)),
    "tensor": (torch.ones(8), lambda held: held, lambda held: held.data.add_(1)),
    "item": (torch.ones(()), lambda held: held.item(), lambda held: held.add_(1)),
    "partial": (partial(pow, 2, exp=2), lambda held: held(), lambda held: held.keywords.update(exp=3)),
}


@pytest.mark.parametrize("kind", ATTRIBUTES)
def test_it_follows_what_an_attribute_holds(kind):
    held, use, edit = ATTRIBUTES[kind]
    pair = pair_of(Calls(lambda self, x: x * use(self.held), held=copy.deepcopy(held)))
    assert_same(pair, X)
    before = pair[0](X)
    for model in pair:
        edit(model.held) if callable(edit) else setattr(model, "held", 3.0 if edit is None else edit)
    assert_same(pair, X)
    assert not torch.equal(pair[0](X), before)


def test_it_follows_an_attribute_that_was_absent_and_ignores_one_that_is_not_read():
    pair = pair_of(Calls(lambda self, x: x * getattr(self, "gain" + "s", 1)))
    assert_same(pair, X)
    with recordings() as made:
        pair[0].epoch = 1
        assert_same(pair, X)
    for add in (lambda one: one.register_buffer("gains", X), lambda one: delattr(one, "gains")):
        for model in pair:
            add(model)
        assert_same(pair, X)
    assert not made


class Head(nn.Linear):
    gain = 1.0

    def forward(self, x):
        return self.activate(super().forward(x)) * self.gain * SCALE * SETTINGS["scales"][0]

    def activate(self, x):
        return nn.functional.relu(x)


@pytest.mark.parametrize(
    "edit",
    [
        lambda patch, model: patch.setattr(sys.modules[__name__], "SCALE", 3.0),
        lambda patch, model: patch.setitem(SETTINGS, "scales", [3.0]),
        lambda patch, model: patch.setattr(Head, "gain", 3.0),
        lambda patch, model: patch.setattr(Head, "activate", lambda self, x: x.tanh()),
        lambda patch, model: patch.setattr(Head.activate, "__code__", (lambda self, x: x.tanh()).__code__),
        lambda patch, model: patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.t()),
        lambda patch, model: patch.setattr(nn.functional, "relu", torch.tanh),
        lambda patch, model: setattr(model[0], "activate", MethodType(lambda self, x: -x, model[0])),
        lambda patch, model: setattr(model[0], "forward", torch.tanh),
        lambda patch, model: setattr(model[0], "__class__", nn.Linear),
        lambda patch, model: model.append(nn.Tanh().eval()),
        lambda patch, model: nn.utils.parametrizations.weight_norm(model[0]).parametrizations.weight.original0.mul_(2),
    ],
)
def test_it_follows_its_code_and_the_globals_of_that(edit, monkeypatch):
    pair = pair_of(nn.Sequential(Head(8, 8)).eval())
    before = pair[0](X)
    for model in pair:
        edit(monkeypatch, model)
        model.eval()
    assert_same(pair, X)
    assert not torch.equal(pair[0](X), before)


def test_it_follows_a_closure_and_the_environment(monkeypatch):
    import os

    scale = 2.0
    pair = pair_of(Calls(lambda _, x: x * scale * int(os.environ.get("GAIN", 1))))
    assert_same(pair, X)
    scale = 3.0
    assert_same(pair, X)
    monkeypatch.setenv("GAIN", "2")
    assert_same(pair, X)


def test_a_constant_argument_counts_by_its_bits():
    pair = pair_of(Calls(lambda _, x, sign: x.copysign(sign)))
    with recordings() as made:
        for sign in ("0", "-0", "nan", "nan", "0"):
            assert_same(pair, X, float(sign))
    assert len(made) == 3


def test_adapters_that_have_been_seen_need_no_capture():
    config = peft.LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False)
    model = peft.get_peft_model(layers(), config, adapter_name="first")
    model.add_adapter("second", copy.deepcopy(config))
    pair = pair_of(model.eval())

    def each_in_turn():
        for name in ("second", "first"):
            assert_same(pair, X)
            for one in pair:
                one.set_adapter(name)
        with pair[0].disable_adapter(), pair[1].disable_adapter():
            assert_same(pair, X)

    each_in_turn()
    with recordings() as made:
        each_in_turn()
    assert not made and len(stillrun.status(pair[0]).graphs) == 3
    for one in pair:
        one.merge_adapter()
    assert_same(pair, X)
