"""Refuses another torch than the one that the extension was built against, since LibTorch has no stable ABI."""

from pathlib import Path

import torch

_built_against = Path(__file__).with_name("torch_version.txt").read_text(encoding="utf-8").partition("+")[0]
if torch.__version__.partition("+")[0] != _built_against:
    raise ImportError(
        f"stillrun was built against torch {_built_against}, but torch {torch.__version__} is installed. "
        f"Install torch=={_built_against}, or build stillrun again with `pip install --no-build-isolation`."
    )
