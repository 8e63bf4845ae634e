"""Loading TorchScript archives, and refusing other files with their cause."""

import os
import re
import zipfile

import pytest
import torch

import stillrun
from benchmarks.workloads import mlp
from eager import assert_agree, kernels, randn

CALLS = [(torch.linspace(-1, 1, rows * 8).view(rows, 8),) for rows in (2, 7, 2)]


@pytest.fixture
def model():
    return mlp(8, 16, 3).eval()


@pytest.fixture
def path(model, tmp_path):
    torch.jit.script(model).save(tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.mark.parametrize("spell", [str, lambda path: path], ids=["str", "Path"])
def test_a_loaded_model_matches_eager_and_no_longer_needs_its_file(model, path, spell):
    fast = stillrun.load(spell(path))
    path.unlink()
    assert_agree(fast, model, CALLS)


@pytest.mark.parametrize(
    "convert",
    [lambda model: torch.jit.trace(model, CALLS[0]), lambda model: torch.jit.freeze(torch.jit.script(model))],
    ids=["traced", "frozen"],
)
def test_traced_and_frozen_archives_load(model, tmp_path, convert):
    convert(model).save(tmp_path / "model.pt")
    assert_agree(stillrun.load(tmp_path / "model.pt"), model, CALLS)


def test_load_takes_the_options_of_compile(model, path):
    fast = stillrun.load(path, linear="blas", debug=True)
    assert_agree(fast, model, CALLS)
    assert kernels(fast.explain(*randn((2, 8)))).count("blas") == 2


def assert_refused(path, cause):
    with pytest.raises((OSError, RuntimeError, ValueError)) as error:
        stillrun.load(path)
    assert str(path) in str(error.value)
    assert re.search(cause, str(error.value).replace(str(path), ""), re.IGNORECASE)


def test_a_missing_file_is_named(tmp_path):
    assert_refused(tmp_path / "absent.pt", "no such file|not exist|not found")


def test_a_directory_is_named(tmp_path):
    assert_refused(tmp_path, "directory")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read any file")
def test_an_unreadable_file_is_named(path):
    path.chmod(0)
    assert_refused(path, "permission")


@pytest.mark.parametrize("kept", [0.0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_refused(path, kept):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * kept)])
    assert_refused(path, "truncated|empty|corrupt|archive")


def write_text(path):
    path.write_text("name,score\n" * 100)


def write_checkpoint(path):
    torch.save({"weight": torch.ones(3)}, path)


def write_other_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes/readme.txt", "no model here")


@pytest.mark.parametrize("write", [write_text, write_checkpoint, write_other_zip])
def test_a_foreign_file_is_refused(tmp_path, write):
    write(tmp_path / "other.pt")
    assert_refused(tmp_path / "other.pt", "TorchScript|archive")
