"""`cache_dir`, in which a second process finds what the first has captured."""

import copy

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
