"""Whatever is done to a file after it was loaded, the model keeps its answers and the user keeps their data."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import stillrun
from narrow import mlp
from processes import run_script

X = torch.randn(3, 300)


@pytest.fixture
def path(tmp_path):
    stillrun.compile(mlp()).save(tmp_path / "model")
    stillrun.compile(mlp()).save(tmp_path / "other")
    return tmp_path / "model"


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


HARMS = {
    "copied over here": lambda path: shutil.copyfile(path.with_name("other"), path),
    "copied over by cp": lambda path: subprocess.run(["cp", path.with_name("other"), path], check=True),
    "truncated": lambda path: os.truncate(path, 0),
    "edited": lambda path: subprocess.run(
        ["dd", "if=/dev/zero", f"of={path}", "bs=4k", "seek=2", "count=50", "conv=notrunc", "status=none"], check=True
    ),
    "removed": os.unlink,
}


@pytest.mark.parametrize("harm", HARMS)
def test_the_model_keeps_its_answers(path, harm):
    models = [stillrun.load(path), stillrun.load(path)]
    expected = models[0](X)
    assert is_mapped(path)
    HARMS[harm](path)
    assert all(torch.equal(model(X), expected) for model in models)


def test_saving_over_its_own_file(path):
    model = stillrun.load(path)
    expected = model(X)
    with path.open("wb") as file:
        model.save(file)
    assert torch.equal(model(X), expected) and torch.equal(stillrun.load(path)(X), expected)


def test_a_file_that_is_open_for_writing_is_copied(path):
    with path.open("r+b") as file:
        model = stillrun.load(path)
        expected = model(X)
        file.truncate(0)
    assert not is_mapped(path) and torch.equal(model(X), expected)


def test_a_forked_child_keeps_its_answers_too(path):
    run_script(f"""
        import os
        model, x = stillrun.load({str(path)!r}), torch.randn(3, 300)
        expected = model(x)
        (started, tell_started), (done, tell_done) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            os.write(tell_started, b"."), os.read(done, 1)
            os._exit(not torch.equal(model(x), expected))
        os.read(started, 1), os.truncate({str(path)!r}, 0), os.write(tell_done, b".")
        assert os.waitpid(child, 0)[1] == 0 and torch.equal(model(x), expected)
    """)


def test_saving_follows_a_link_that_leads_nowhere_yet(path):
    (link := path.with_name("latest")).symlink_to("new")
    stillrun.load(path).save(link)
    assert link.is_symlink() and path.with_name("new").read_bytes() == link.read_bytes()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_saving_keeps_the_owner(path):
    os.chown(path, 1234, 5678)
    stillrun.compile(mlp()).save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
