"""The extension is the one that was built against the installed torch."""

from pathlib import Path

import pytest
import torch

from stillrun import _C
from stillrun._compat.choose_build import build_for


@pytest.fixture
def builds(tmp_path):
    for release in ("2.15.0", "2.16.0"):
        (tmp_path / release).mkdir()
    return tmp_path


def test_the_extension_comes_from_the_folder_of_this_torch():
    assert Path(_C.__file__).parent.name == torch.__version__.partition("+")[0]


@pytest.mark.parametrize("version", ["2.15.0", "2.15.0+cpu", "2.16.0+cu132"])
def test_each_variant_of_a_release_gets_its_build(version, builds):
    assert build_for(version, builds) == builds / version[:6]


@pytest.mark.parametrize("version", ["1.2.3", "2.15.1", "2.16.0.dev20261001"])
def test_another_release_is_refused_by_name(version, builds):
    with pytest.raises(ImportError, match=rf"against torch 2.15.0, 2.16.0, but torch {version} is .* torch==2.16.0"):
        build_for(version, builds)


def test_a_clone_that_has_not_been_built_says_so(tmp_path):
    with pytest.raises(ImportError, match="has not been built"):
        build_for("2.16.0", tmp_path / "absent")
