"""What a model reads or changes by a roundabout way still counts, and other threads' edits are theirs."""

import contextlib
import os
import sys
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType, ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

import stillrun
from accelerated import Calls, graph_calls

X = torch.randn(3, 8)


class Table(dict):
    pass


def through_a_weak_reference(_):
    parent = Table(gain=1.0)
    return weakref.ref(parent), lambda held: held()["gain"], lambda: parent.update(gain=3.0)


def through_a_view(_):
    table = {"gain": 1.0}
    return MappingProxyType(table), lambda held: held["gain"], lambda: table.update(gain=3.0)


def by_order(_):
    table = OrderedDict(a=1.0, b=3.0)
    return table, lambda held: next(iter(held.values())), lambda: table.move_to_end("a")


def beside_the_items(_):
    (table := Table()).gain = 1.0
    return table, lambda held: held.gain, lambda: setattr(table, "gain", 3.0)


def on_a_tensor(_):
    (tensor := torch.ones(2)).gain = 1.0
    return tensor, lambda held: held.gain, lambda: setattr(tensor, "gain", 3.0)


def by_a_flag_of_a_weight(_):
    weight = nn.Parameter(torch.ones(2))
    return weight, lambda held: 1.0 if held.requires_grad else 3.0, lambda: weight.requires_grad_(False)


def in_a_distribution(_):
    prior = torch.distributions.Normal(1.0, 1.0)
    return prior, lambda held: held.mean, lambda: setattr(prior, "loc", torch.tensor(3.0))


def by_an_event(_):
    event = threading.Event()
    return event, lambda held: 3.0 if held.is_set() else 1.0, event.set


def absent_from_a_class(_):
    kind = type("Settings", (), {})
    return kind(), lambda held: getattr(held, "gain", 1.0), lambda: setattr(kind, "gain", 3.0)


def in_the_environment(patch):
    return "A GAIN", lambda held: float(os.environ.get(held, 1)), lambda: patch.setenv("A GAIN", "3")


def by_a_late_import(patch):
    patch.setitem(sys.modules, "late_settings", module := ModuleType("late_settings"))
    module.gain = 1.0

    def read(_):
        from late_settings import gain

        return gain

    return None, read, lambda: setattr(module, "gain", 3.0)


@pytest.mark.parametrize(
    "way",
    [
        *(through_a_weak_reference, through_a_view, by_order, beside_the_items, on_a_tensor, by_a_flag_of_a_weight),
        *(in_a_distribution, by_an_event, absent_from_a_class, in_the_environment, by_a_late_import),
    ],
)
def test_a_gain_that_changes(way, monkeypatch):
    held, read, edit = way(monkeypatch)
    model = stillrun.accelerate(Calls(lambda self, x: x * read(self.held), held=held), strict=True)
    torch.testing.assert_close(model(X), X)
    edit()
    torch.testing.assert_close(model(X), X * 3)


def test_the_class_of_an_argument():
    kind = type("Settings", (), {"gain": 1.0})
    model = stillrun.accelerate(Calls(lambda _, x, settings: x * settings.gain), strict=True)
    model(X, kind())
    kind.gain = 3.0
    torch.testing.assert_close(model(X, kind()), X * 3)


def test_sizes_as_keys_are_plain():
    model = stillrun.accelerate(Calls(lambda self, x: self.masks.setdefault(x.shape[:1], x + 1), masks={}), strict=True)
    model(X), model(X[:2])
    assert [type(key[0]) for key in model.masks] == [int, int]


def test_an_average_that_is_kept_by_assigning_data():
    def average(self, x):
        self.mean.data = 0.5 * self.mean.data + x
        return self.mean * 1

    model = stillrun.accelerate(Calls(average, mean=torch.zeros(3, 8)))
    with pytest.warns(match="assigns a tensor's data"):
        model(X)
    torch.testing.assert_close(model(X), X * 1.5)


def test_a_global_that_keeps_what_was_read_is_no_tally():
    seen = SimpleNamespace(places=[])

    def note(_, x):
        seen.places.append(int(x.argmax()))
        return x

    model = stillrun.accelerate(Calls(note))
    with pytest.warns(match="changes 'places'"):
        for place in (5, 5, 7):
            model(torch.eye(9)[place])
    assert seen.places == [5, 5, 7]


def hooked():
    (layer := nn.Identity()).register_forward_hook(lambda *args: args[-1] * 3)
    return [layer]


SPECIAL = {
    "is_inference_mode_enabled": (lambda *_: 3 if torch.is_inference_mode_enabled() else 1, torch.inference_mode),
    "is_grad_enabled": (lambda *_: 3 if torch.is_grad_enabled() else 1, torch.enable_grad),
    "by identity": (lambda self, x: 3 if x is self.own else 1, contextlib.nullcontext),
    "has a hook": (lambda self, _: self.outside[0](1), contextlib.nullcontext),
}


@pytest.mark.filterwarnings("ignore:stillrun")
@pytest.mark.parametrize("reason", SPECIAL)
def test_a_call_that_no_recording_stands_for(reason):
    gain, mode = SPECIAL[reason]
    model = stillrun.accelerate(Calls(lambda self, x: x * gain(self, x), own=X, outside=hooked()))
    model(X.clone())
    with mode():
        torch.testing.assert_close(model(X), X * 3)
    assert reason in stillrun.status(model).eager[0].reason


def test_a_model_that_waits_for_its_own_threads():
    tower = nn.Linear(8, 2).eval()

    def both(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.no_grad()(self.tower), x).result(timeout=30)

    model = stillrun.accelerate(Calls(both, tower=tower))
    with pytest.warns(match="another thread"):
        torch.testing.assert_close(model(X), tower(X))


@pytest.mark.filterwarnings("ignore:stillrun")
@pytest.mark.parametrize("name", ["gain", "note"])
def test_what_another_thread_edits_during_a_recording_stays(name):
    has_read, has_edited = threading.Event(), threading.Event()

    def slow(self, x):
        result = x * self.config.gain
        has_read.set()
        has_edited.wait()
        return result

    def edit():
        has_read.wait()
        setattr(config, name, 3.0)
        has_edited.set()

    model = stillrun.accelerate(Calls(slow, config=(config := SimpleNamespace(gain=1.0, note=1.0))))
    (editor := threading.Thread(target=edit)).start()
    model(X)
    editor.join()
    assert getattr(config, name) == 3
    torch.testing.assert_close(model(X), X * config.gain)
    assert graph_calls(model)


def test_a_freed_weight_takes_no_new_data():
    model = stillrun.accelerate(nn.Sequential(nn.Linear(8, 64)).eval(), keep_eager=False)
    before = model(X)
    with pytest.raises(RuntimeError, match="keep_eager=False gives up"):
        model[0].weight.data = torch.ones(64, 8)
    torch.testing.assert_close(model.to("cpu")(X), before)
