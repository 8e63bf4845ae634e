"""Importing beside another torch than the one built against."""

import runpy

import pytest
import torch

from stillrun import _version_check


def test_another_release_of_torch_is_refused_by_name(monkeypatch):
    built_against = torch.__version__.partition("+")[0]
    monkeypatch.setattr(torch, "__version__", "1.2.3+cpu")
    with pytest.raises(ImportError, match=rf"built against torch {built_against}, but torch 1\.2\.3\+cpu is installed"):
        runpy.run_path(_version_check.__file__)
