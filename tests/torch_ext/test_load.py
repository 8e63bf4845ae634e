"""Loading TorchScript archives, and refusing other files with their cause."""

import os
import pickle
import re
import struct
import zipfile

import pytest
import torch

import stillrun
from benchmarks.workloads import mlp
from eager import assert_agree, kernels, randn
from stillrun._compat import torchscript as jit

CALLS = [(torch.linspace(-1, 1, rows * 8).view(rows, 8),) for rows in (2, 7, 2)]


@pytest.fixture
def model():
    return mlp(8, 16, 3).eval()


@pytest.fixture
def path(model, tmp_path):
    jit.script(model).save(tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.mark.parametrize("spell", [str, lambda path: path], ids=["str", "Path"])
def test_a_loaded_model_matches_eager_and_no_longer_needs_its_file(model, path, spell):
    fast = stillrun.load(spell(path))
    path.unlink()
    assert_agree(fast, model, CALLS)


@pytest.mark.parametrize(
    "convert",
    [lambda model: jit.trace(model, CALLS[0]), lambda model: jit.freeze(jit.script(model))],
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
    assert "\n" not in str(error.value)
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


def write_other_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes/readme.txt", "no model here")


@pytest.mark.parametrize("write", [write_text, write_other_zip, lambda path: path.write_bytes(pickle.dumps([1, 2]))])
def test_a_foreign_file_is_refused(tmp_path, write):
    write(tmp_path / "other.pt")
    assert_refused(tmp_path / "other.pt", "neither a TorchScript archive")


@pytest.mark.parametrize("name", ["mod\u00e8le final.pt", "script.pt2", "model"])
def test_content_tells_a_script_from_an_export(model, tmp_path, name):
    torch.export.save(torch.export.export(model, CALLS[0]), tmp_path / "first.pt2")
    jit.script(model).save(tmp_path / "first.pt")
    for first in ("first.pt2", "first.pt"):
        assert_agree(stillrun.load((tmp_path / first).replace(tmp_path / name)), model, CALLS[:1])


class Tripwire:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda model, _: model.state_dict(), "state_dict.*torch.export.save"),
        (lambda model, extra: {"epoch": 3, "extra": extra, "model": model.state_dict()}, "state_dict"),
        (lambda model, extra: [extra, model], "pickled module.*torch.export.save"),
        (lambda model, _: stillrun.compile(model), "pickled stillrun model"),
    ],
    ids=["weights", "checkpoint", "module", "compiled"],
)
def test_a_pickle_is_named_and_not_unpickled(model, tmp_path, content, cause, protocol, as_zip):
    value = content(model, Tripwire(tmp_path / "unpickled"))
    torch.save(value, tmp_path / "other.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
    assert_refused(tmp_path / "other.pt", cause)
    assert not (tmp_path / "unpickled").exists()


# Its length starts with the byte that a pickle starts with.
SAFETENSORS_HEADER = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'.ljust(0x80)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n", "git lfs pull"),
        (b"\x08\x0a\x12\x07pytorch\x1a\x062.15.0", "ONNX"),
        (struct.pack("<Q", 0x80) + SAFETENSORS_HEADER + bytes(4), "safetensors.*state_dict"),
    ],
    ids=["lfs", "onnx", "safetensors"],
)
def test_a_file_of_another_format_is_named(tmp_path, content, cause):
    (tmp_path / "other.pt").write_bytes(content)
    assert_refused(tmp_path / "other.pt", cause)


@pytest.mark.parametrize(
    ("record", "cause"),
    [("data/aotinductor/model/model.so", "AOTInductor"), ("models/model.json", "exported program.*export it again")],
)
def test_a_package_without_a_readable_graph_is_named(tmp_path, record, cause):
    with zipfile.ZipFile(tmp_path / "other.pt2", "w") as archive:
        archive.writestr("other/archive_format", "pt2")
        archive.writestr(f"other/{record}", "")
    assert_refused(tmp_path / "other.pt2", cause)
