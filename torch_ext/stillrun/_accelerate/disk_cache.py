"""Keeps the graphs of a model in one file of `cache_dir`, over one set of weights."""

import json
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from stillrun import _C
from stillrun._accelerate.keys import key_of_attributes, key_of_code, key_of_values
from stillrun._accelerate.weights import tensors_of
from stillrun._model import Model

# Of what the names of the programs hold. It is part of the key, so another version starts another file.
VERSION = 1


class DiskCache:
    def __init__(self, folder: str, root: nn.Module, options: Any) -> None:
        self.root, self.attributes, self.is_outdated = root, key_of_attributes(root), False
        key = key_of_values(VERSION, key_of_code(root), self.attributes, list(tensors_of(root)), options)
        self.path = Path(folder).expanduser() / f"{key}.stillrun"

    def load(self) -> list[tuple[dict[str, Any], Model]]:
        """Each model with its label. There are none if the file is missing or damaged."""
        try:
            return [(json.loads(name), Model(engine)) for name, engine in _C.load_programs(str(self.path)).items()]
        except (RuntimeError, ValueError, TypeError, OSError):
            return []

    def save(self, entries: list[tuple[dict[str, Any], Model]]) -> None:
        """In one step, so of processes that race the last wins whole."""
        self.is_outdated = self.is_outdated or key_of_attributes(self.root) != self.attributes
        if self.is_outdated:  # The newest graph is another model's.
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _C.save_programs({json.dumps(label): model._engine for label, model in entries}, str(self.path))
        except (RuntimeError, OSError) as error:
            warnings.warn(
                f"stillrun: cannot write to cache_dir, so the next process captures again: {error}", stacklevel=1
            )
