"""The file that `save` writes, and those that earlier releases wrote."""

import os
import pickle
import resource
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import stillrun
from benchmarks.workloads import mlp
from eager import assert_agree, assert_same, kernels, randn
from stillrun._compat import torchscript as jit

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def model():
    return mlp(64, 96, 3).eval()


@pytest.fixture
def fast(model):
    fast = stillrun.compile(jit.script(model))
    fast(*randn((2, 64)))  # which packs the weights
    return fast


def test_the_file_holds_the_source_weights_bit_for_bit(model, fast, tmp_path):
    fast.save(tmp_path / "model.pt", packed=False)
    stored = jit.load(tmp_path / "model.pt").state_dict()
    assert all(torch.equal(stored[name], weight) for name, weight in model.state_dict().items())
    assert_agree(fast, model, [randn((2, 64))])


def test_only_a_script_can_be_saved_as_one(model, tmp_path):
    with pytest.raises(ValueError, match="came from no script"):
        stillrun.compile(model, *randn((2, 64))).save(tmp_path / "model.pt", packed=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_the_file_runs_on_another_instruction_set(model, fast, capability, packed, tmp_path):
    fast.save(tmp_path / "model.pt", packed=packed)
    code = "import stillrun, torch; torch.save(stillrun.load('model.pt')(torch.ones(2, 64)), 'y.pt')"
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, check=True
    )
    assert_same(torch.load(tmp_path / "y.pt"), model(torch.ones(2, 64)))


def test_an_option_of_load_replaces_only_that_one(model, tmp_path):
    stillrun.compile(jit.script(model), linear="blas", max_plans=0).save(tmp_path / "model.pt")
    loaded = stillrun.load(tmp_path / "model.pt", max_plans=5)
    assert "blas" in kernels(loaded.explain(*randn((2, 64))))
    assert loaded.stats().plans == 1


@pytest.mark.parametrize("packed", [False, True])
def test_a_write_that_fails_half_way_leaves_the_old_file(fast, packed, tmp_path):
    path = tmp_path / "model.pt"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(RuntimeError, match=r"model\.pt.*too large"):
            fast.save(path, packed=packed)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_saving_over_a_link_keeps_the_link_and_the_permissions(model, fast, tmp_path):
    real, link = tmp_path / "real.pt", tmp_path / "link.pt"
    real.touch(0o600)
    link.symlink_to(real)
    fast.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert_agree(stillrun.load(real), model, [randn((2, 64))])


@pytest.mark.parametrize(("name", "cause"), [("absent/model.pt", "No such file"), (".", "directory")])
def test_a_path_that_cannot_be_written_is_named(fast, tmp_path, name, cause):
    with pytest.raises(RuntimeError, match=cause):
        fast.save(tmp_path / name)


def test_a_file_of_a_later_version_is_refused(fast, tmp_path):
    fast.save(tmp_path / "now.pt")
    with zipfile.ZipFile(tmp_path / "now.pt") as now, zipfile.ZipFile(tmp_path / "later.pt", "w") as later:
        for name in now.namelist():
            later.writestr(name, "3" if name.endswith("stillrun.version") else now.read(name))
    with pytest.raises(RuntimeError, match="version 3"):
        stillrun.load(tmp_path / "later.pt")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("v1.pt", stillrun.load),
        ("v1.pickle", lambda path: pickle.loads(path.read_bytes())),
        ("v1_parent.pt", jit.load),
        ("v2_script.stillrun", stillrun.load),
        ("v2_whole_script.stillrun", stillrun.load),
        ("v2_text.stillrun", stillrun.load),
    ],
)
def test_a_stored_model_opens_with_its_weights_state_and_options(name, read):
    """The model adds `x @ [[1, 2], [3, 4]]` to a running total, was called once on ones, and has `linear="blas"`."""
    stored = read(STORED / name)
    assert stored(torch.tensor([[1.0, 0.0]])).tolist() == [[5, 8]]
    if isinstance(stored, stillrun.Model):
        assert "blas" in kernels(stored.explain(torch.ones(1, 2)))


@pytest.mark.parametrize("name", ["v1_exported.pt", "v2_exported.stillrun"])
def test_a_stored_export_opens_with_its_signature_and_guards(name):
    """The model is `lambda x, *, gain: Pair(x * gain, {0: x.sum()})`, for up to 4 elements and a gain of 2."""
    stored = stillrun.load(STORED / name)
    result = stored(torch.ones(3), gain=2)
    assert (result.left.tolist(), result.right) == ([2, 2, 2], {0: 3})
    with pytest.raises(ValueError, match="at most 4"):
        stored(torch.ones(5), gain=2)


def test_stored_panels_hold_the_weights_that_they_were_packed_from():
    """Each parameter counts up in steps of 1/64 from -1, in the order of its elements."""
    model = nn.Sequential(nn.Conv2d(4, 6, (3, 2), groups=2), nn.Flatten(), nn.Linear(6, 19)).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(torch.arange(weight.numel()).view_as(weight) / 64 - 1)
    assert_agree(stillrun.load(STORED / "v2_panels.stillrun", verify=True), model, [randn((2, 4, 3, 2))])
