"""`cache_dir`, in which a second process finds the weights that the first has packed."""

import copy
from pathlib import Path

import pytest
import torch
import transformers

import stillrun
from accelerated import Calls
from generators import make, prompt
from narrow import mlp
from stillrun._weights.calibration import Calibration


def files(folder):
    """Each with its inode, which a rewrite changes."""
    return {path: path.stat().st_ino for path in folder.rglob("*.stillrun")}


@pytest.fixture
def run(tmp_path):
    x = torch.randn(3, 300)
    return torch.no_grad()(
        lambda model, **options: stillrun.accelerate(copy.deepcopy(model), **{"cache_dir": tmp_path / "a b"} | options)(
            x
        )
    )


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_generation_starts_from_it_with_one_copy_of_the_weights(name, precision, tmp_path):
    model, tokens = make(name), prompt(1, 7)

    def generate():
        fast = stillrun.accelerate(copy.deepcopy(model), precision=precision, cache_dir=tmp_path, keep_eager=False)
        return fast.generate(tokens, max_new_tokens=9), fast

    (first, _), written = generate(), files(tmp_path)
    second, fast = generate()
    assert torch.equal(first, second) and len(written) == 1 and files(tmp_path) == written
    assert str(*written) in Path("/proc/self/maps").read_text()
    tables = [
        x for graph in stillrun.status(fast).graphs for _, x in graph.model._engine.tensors() if x.shape[:1] == (99,)
    ]
    assert len(tables) > 1 and len({x.untyped_storage()._cdata for x in tables}) == 1


def test_the_key_covers_the_weights_and_what_rounds_them(run, tmp_path):
    model = mlp()
    assert torch.equal(run(model), run(model, precision="float32", max_plans=3)) and len(files(tmp_path)) == 1
    run(model, precision="int8")
    run(model, precision="int8", keep_float="0")
    model[0].weight.data[5, 5] += 1
    run(model)
    assert len(files(tmp_path)) == 4


def test_a_second_start_does_not_calibrate(run, monkeypatch):
    model, options = mlp(), {"precision": "int8", "calibration": [torch.randn(40, 300)]}
    first = run(model, **options)
    monkeypatch.delattr(Calibration, "search")
    assert torch.equal(run(model, **options), first)


def test_it_hits_for_the_same_model_in_another_folder(tmp_path):
    model = make("gpt2")
    for place in ("build", "release"):
        model.save_pretrained(tmp_path / place)
        loaded = transformers.AutoModel.from_pretrained(tmp_path / place)
        stillrun.accelerate(loaded, cache_dir=tmp_path / "cache")(prompt(1, 4))
    assert len(files(tmp_path)) == 1


def test_the_live_module_decides_all_but_the_weights(run):
    model = Calls(lambda self, x: self.layers(x) * self.gain + self.shift, layers=mlp(), gain=1.0)
    model.register_buffer("shift", torch.zeros(()))
    first = run(model)
    model.gain = 2.0
    model.shift.add_(1)
    torch.testing.assert_close(run(model), 2 * first + 1)


def test_an_edited_model_does_not_spoil_the_entry(run, tmp_path):
    model = mlp()
    edited = stillrun.accelerate(copy.deepcopy(model), cache_dir=tmp_path / "a b")
    edited(torch.ones(3, 300))
    written = files(tmp_path)
    edited[0].weight.data.mul_(2)
    edited(torch.ones(2, 3, 300))
    assert files(tmp_path) == written and torch.equal(run(model), run(model, max_plans=9, cache_dir=None))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:1000], lambda data: data[:9000] + bytes(64) + data[9064:], lambda _: b""]
)
def test_a_damaged_entry_is_rebuilt(damage, run, tmp_path):
    model = mlp()
    expected = run(model)
    (path,) = tmp_path.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    damaged = files(tmp_path)
    assert torch.equal(run(model), expected) and (rebuilt := files(tmp_path)) != damaged
    assert torch.equal(run(model), expected) and files(tmp_path) == rebuilt


def test_a_folder_that_cannot_be_written_costs_a_warning(run, tmp_path):
    (tmp_path / "a b").touch()
    with pytest.warns(UserWarning, match="cannot write to cache_dir"):
        assert run(mlp()).shape == (3, 67)
