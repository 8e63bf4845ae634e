"""`cache_dir`, in which a second process finds what the first has captured."""

import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stillrun
from generators import make, prompt
from narrow import mlp
from stillrun._accelerate import accelerator


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], accelerator.capture
    monkeypatch.setattr(accelerator, "capture", lambda *args, **kwargs: made.append(1) or capture(*args, **kwargs))
    return made


@pytest.fixture
def run(tmp_path):
    x = torch.randn(3, 300)
    return torch.no_grad()(
        lambda model, **options: stillrun.accelerate(copy.deepcopy(model), cache_dir=tmp_path / "a b", **options)(x)
    )


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_generation_starts_from_it_with_one_copy_of_the_weights(name, tmp_path, captures):
    model, tokens = make(name), prompt(1, 7)

    def generate():
        fast = stillrun.accelerate(copy.deepcopy(model), precision="int8", cache_dir=tmp_path, keep_eager=False)
        return fast.generate(tokens, max_new_tokens=9), fast

    first, _ = generate()
    captures.clear()
    second, fast = generate()
    assert torch.equal(first, second) and not captures and len(list(tmp_path.iterdir())) == 1
    tables = [
        x for graph in stillrun.status(fast).graphs for _, x in graph.model._engine.tensors() if x.shape[:1] == (99,)
    ]
    assert len(tables) > 1 and len({x.untyped_storage()._cdata for x in tables}) == 1


def test_the_key_covers_weights_attributes_code_and_options(run, captures):
    model = mlp()
    assert torch.equal(run(model), run(model)) and len(captures) == 1
    run(model, precision="int8")
    model[0].weight.data[5, 5] += 1
    run(model)
    model[3].eps = 0.1
    run(model)
    model[1] = torch.nn.SiLU().eval()
    run(model)
    assert len(captures) == 5


class Holds(torch.nn.Module):
    def __init__(self, held, use):
        super().__init__()
        self.held, self.use, self.training = held, use, False

    def forward(self, x):
        return x * self.use(self.held)


@pytest.mark.parametrize(
    ("hold", "use"),
    [
        (lambda n: SimpleNamespace(scale=n), lambda held: held.scale),
        (np.float32, float),
        (lambda n: [torch.tensor(n)], lambda held: held[0]),
        (lambda n: partial(abs, n), lambda held: held()),
        (lambda n: lambda: n, lambda held: held()),
    ],
    ids=["object", "numpy", "list", "partial", "closure"],
)
def test_the_key_covers_what_an_attribute_holds(hold, use, run, captures):
    two, four, again = (run(Holds(hold(n), use)) for n in (2.0, 4.0, 2.0))
    assert torch.equal(two * 2, four) and torch.equal(two, again) and len(captures) == 2


def test_what_is_captured_after_an_edit_is_not_stored_for_the_unedited_model(run, tmp_path):
    edited = stillrun.accelerate(Holds(2.0, float), cache_dir=tmp_path / "a b")
    edited(torch.ones(3))
    edited.held = 5.0
    edited(torch.ones(3, 300))
    assert torch.equal(run(Holds(2.0, float)), 2 * run(Holds(1.0, float)))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:1000], lambda data: data[:9000] + bytes(64) + data[9064:], lambda _: b""]
)
def test_a_damaged_entry_is_rebuilt(damage, run, captures, tmp_path):
    model = mlp()
    expected = run(model)
    (path,) = tmp_path.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert torch.equal(run(model), expected) and torch.equal(run(model), expected) and len(captures) == 2


def test_a_folder_that_cannot_be_written_costs_a_warning(run, tmp_path):
    (tmp_path / "a b").touch()
    with pytest.warns(UserWarning, match="cannot write to cache_dir"):
        assert run(mlp()).shape == (3, 67)
