"""A compiled model is an `nn.Module`: it is copied, stored, hooked and used as a child like any other."""

import copy
import io
import multiprocessing
import pickle
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

import stillrun
from benchmarks.workloads import mlp
from eager import assert_agree, assert_same, kernels, randn
from stillrun._compat import torchscript as jit

CALLS = [(torch.linspace(-1, 1, rows * 4).view(rows, 4),) for rows in (2, 7, 2)]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("total", torch.zeros(3))
        self.calls = 0

    def forward(self, x: Tensor):
        self.calls += 1
        self.total += self.linear(x).sum(0)
        return self.total * self.calls


def by_file(fast, folder):
    fast.save(folder / "a modèl.pt")
    return stillrun.load(folder / "a modèl.pt")


def by_torch_save(fast, folder):
    torch.save(nn.Sequential(fast), folder / "parent.pt")
    return torch.load(folder / "parent.pt", weights_only=False)[0]


COPIES = {
    "deepcopy": lambda fast, _: copy.deepcopy(fast),
    "pickle": lambda fast, _: pickle.loads(pickle.dumps(fast)),
    "file": by_file,
    "torch.save": by_torch_save,
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_starts_from_the_current_state_and_goes_its_own_way(way, tmp_path):
    model = Counter().eval()
    fast = stillrun.compile(jit.script(model))
    assert_agree(fast, model, CALLS)
    other = COPIES[way](fast, tmp_path)
    assert_agree(other, copy.deepcopy(model), CALLS)
    assert_agree(fast, model, CALLS)


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_has_the_options(way, tmp_path):
    other = COPIES[way](stillrun.compile(jit.script(mlp(4, 3)), linear="blas", max_plans=1), tmp_path)
    assert kernels(other.explain(*CALLS[0])) == ["blas"]
    other(*CALLS[1])
    assert other.stats().plans == 1


@pytest.mark.parametrize("way", COPIES)
def test_a_compiled_function_is_copied(way, tmp_path):
    def scaled(x: Tensor, gain: float = 2.0):
        return x.relu() * gain

    assert_agree(COPIES[way](stillrun.compile(jit.script(scaled)), tmp_path), scaled, CALLS)


class Pair(NamedTuple):
    first: Tensor
    count: int


class Child(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x: Tensor, extra: list[Tensor] | None = None, gain: float = 2.0):
        y = self.linear(x) * gain
        return y if extra is None else y + extra[0], {"size": y.sum(1)}

    @torch.jit.export
    def negated(self, x: Tensor):
        return -self.linear(x)


class Parent(nn.Module):
    def __init__(self, child, other):
        super().__init__()
        self.child, self.other = child, other

    def forward(self, x: Tensor):
        y, named = self.child(x.tanh(), gain=0.5)
        z, _ = self.child(x, [self.child.negated(x)])
        return self.other(y + z) + named["size"].unsqueeze(1)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("capture", [jit.script, lambda parent: jit.trace(parent, CALLS[0])])
def test_a_parent_is_captured_saved_and_loaded(capture):
    eager = Parent(Child(), mlp(3, 5)).eval()
    parent = Parent(*(stillrun.compile(jit.script(child)) for child in eager.children())).eval()
    captured = capture(parent)
    assert isinstance(parent.child, stillrun.Model)
    assert_agree(parent, eager, CALLS)

    calls = parent.other.stats().calls
    assert_agree(captured, eager, CALLS)
    assert parent.other.stats().calls == calls + len(CALLS)
    loaded = jit.load(io.BytesIO(captured.save_to_buffer()))
    assert_agree(loaded, eager, CALLS)
    assert_agree(stillrun.compile(loaded), eager, CALLS)


def test_a_scripted_parent_gets_a_named_tuple():
    def count(x: Tensor):
        return Pair(x * 2, x.size(0))

    class Reader(nn.Module):
        def __init__(self, child):
            super().__init__()
            self.child = child

        def forward(self, x: Tensor):
            pair = self.child(x)
            return pair.first + pair.count

    scripted = jit.script(Reader(stillrun.compile(jit.script(count))))
    assert_agree(jit.load(io.BytesIO(scripted.save_to_buffer())), Reader(count), CALLS)


def test_a_parent_is_exported_after_the_child_has_packed_its_weights():
    model = mlp(4, 3)
    parent = nn.Sequential(stillrun.compile(model))
    assert_agree(parent, model, CALLS)
    assert_agree(torch.export.export(parent, CALLS[0]).module(), model, CALLS[:1])
    assert_agree(parent, model, CALLS)


def test_torch_jit_save_writes_the_model(tmp_path):
    model = mlp(4, 3)
    jit.save(stillrun.compile(model), tmp_path / "model.pt")
    assert_agree(stillrun.load(tmp_path / "model.pt"), model, CALLS)


def test_a_method_whose_name_is_taken_is_pointed_out():
    class Model(nn.ReLU):
        @torch.jit.export
        def stats(self):
            return 7

    with pytest.warns(UserWarning, match="handle.call"):
        assert stillrun.compile(Model()).handle.call("stats", ()) == 7


def test_hooks_run_and_can_be_removed():
    model = mlp(4, 3)
    fast = stillrun.compile(jit.script(model))
    (x,) = CALLS[0]
    with fast.register_forward_pre_hook(lambda _, args: -args[0]), fast.register_forward_hook(lambda _, a, y: y + 1):
        assert_same(fast(x), model(-x) + 1)
    assert_same(fast(x), model(x))


def test_a_parent_treats_it_as_a_module_with_no_parameters():
    model = mlp(4, 3)
    parent = nn.Sequential(stillrun.compile(jit.script(model)), nn.Identity()).train().eval().to("cpu")
    assert (list(parent.parameters()), parent.state_dict()) == ([], {})
    assert "Model" in repr(parent)
    assert_agree(parent, model, CALLS)


def test_a_child_forked_after_parallel_calls_runs_on_two_threads():
    torch.set_num_threads(2)
    model = mlp(256, 512, 256)
    fast = stillrun.compile(jit.script(model))
    calls = [randn((rows, 256)) for rows in (128, 200)]
    assert_agree(fast, model, calls[:1])
    child = multiprocessing.get_context("fork").Process(target=assert_agree, args=(fast, model, calls))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_agree(fast, model, calls)
