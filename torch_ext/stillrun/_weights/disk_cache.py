"""Keeps the packed weights of a module in one file of `cache_dir`.

It keeps no graph, since no key could cover all the code that a graph depends on. Recording one again is quick.
"""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from stillrun import _C
from stillrun._model import Model
from stillrun._weights.draft import Draft
from stillrun._weights.record import Record
from stillrun._weights.weight_set import WeightSet

# Of what the file holds. It is part of the key, so another version starts another file.
VERSION = 2


class DiskCache:
    """The file holds the programs that first packed each weight. The name of each lists its weights' checksums."""

    def __init__(self, folder: str, weights: WeightSet, tensors: Mapping[str, Tensor], key: Iterable[str]) -> None:
        """`key` has the names of those tensors whose values tell one model from another."""
        found = dict(zip(tensors, weights.records_of(list(tensors.values())), strict=True))
        self.records = {name: record for name, record in found.items() if record}
        self.key = [name for name in key if name in self.records]
        self.engines: dict[str, _C.Engine] = {}
        self.stored: set[Record] = set()
        quantization = weights.quantization
        facts = (
            (VERSION, version("stillrun"), quantization.precision, weights.settings.get("linear") == "blas"),
            (sorted(quantization.keep_float), pytree.tree_map_only(Tensor, summary, quantization.calibration)),
            [(name, tensors[name].dtype, tensors[name].shape, self.records[name].checksum) for name in self.key],
        )
        self.path = Path(folder).expanduser() / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:40]}.stillrun"
        self.load(tensors)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """A file that is missing or damaged is as good as an empty one."""
        try:
            self.engines = _C.load_programs(str(self.path))
        except (RuntimeError, ValueError, TypeError, OSError):
            return
        for label, engine in self.engines.items():
            checksums = json.loads(label)
            for name, packed in Draft.of(Model(engine)).names:
                record = self.records.get(name)
                if record and checksums.get(name) == record.checksum and size_of(packed) == size_of(tensors[name]):
                    record.packed = _C.PackedWeight.of(packed)
                    self.stored.add(record)

    def add(self, model: Model, records: Iterable[Record]) -> None:
        """Saves the model if it has packed a weight that the file lacks. Of processes that race, the last wins."""
        own = {record for record in records if record.packed} & {*self.records.values()}
        if any(self.records[name].is_outdated() for name in self.key):  # These are another model's weights.
            self.records, self.key, self.engines, self.stored = {}, [], {}, set()
        elif not own <= self.stored:
            self.stored |= own
            label = json.dumps({name: record.checksum for name, record in self.records.items() if record in own})
            self.engines[label] = model._engine
            self.save()

    def save(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _C.save_programs(self.engines, str(self.path), {})
        except (RuntimeError, OSError) as error:
            warnings.warn(
                f"stillrun: cannot write to cache_dir, so the next process packs again: {error}", stacklevel=1
            )


def summary(tensor: Tensor) -> Any:
    return tensor.dtype, tensor.shape, _C.checksum(tensor.detach().contiguous().clone())


def size_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()
