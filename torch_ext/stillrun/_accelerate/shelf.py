"""Keeps the graphs of a model in one file of `cache_dir`, over one set of weights."""

import hashlib
import inspect
import json
import marshal
import warnings
import zlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from stillrun import _C
from stillrun._accelerate.weights import tensors_of
from stillrun._model import Model
from stillrun._trees import is_literal

# Of what the names of the programs hold. It is part of the key, so another version starts another file.
VERSION = 1


class Shelf:
    def __init__(self, folder: str, root: nn.Module, options: Any) -> None:
        self.path = Path(folder).expanduser() / f"{key_of(root, options)}.stillrun"

    def load(self) -> list[tuple[dict[str, Any], Model]]:
        """Each model with its label. There are none if the file is missing or damaged."""
        try:
            return [(json.loads(name), Model(engine)) for name, engine in _C.load_programs(str(self.path)).items()]
        except (RuntimeError, ValueError, TypeError, OSError):
            return []

    def save(self, entries: list[tuple[dict[str, Any], Model]]) -> None:
        """In one step, so of processes that race the last wins whole."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _C.save_programs({json.dumps(label): model._engine for label, model in entries}, str(self.path))
        except (RuntimeError, OSError) as error:
            warnings.warn(
                f"stillrun: cannot write to cache_dir, so the next process captures again: {error}", stacklevel=1
            )


def key_of(root: nn.Module, options: Any) -> str:
    modules = list(root.named_modules())
    classes = dict.fromkeys(base for _, module in modules for base in type(module).__mro__)
    packages = sorted(
        {"stillrun", "torch"} | {base.__module__.partition(".")[0] for base in classes} & {"transformers"}
    )
    files = dict.fromkeys(
        source_of(base) for base in classes if base.__module__.partition(".")[0] not in ("torch", "builtins")
    )
    checksums: dict[int, Any] = {}

    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in checksums:
                checksums[id(value)] = checksum(value)
            return checksums[id(value)]
        if hasattr(value, "to_json_string"):  # The configuration of a model of transformers.
            if id(value) not in checksums:
                checksums[id(value)] = (
                    value.to_json_string(use_diff=False),
                    getattr(value, "_attn_implementation", None),
                )
            return checksums[id(value)]
        if inspect.isroutine(value):
            return getattr(value, "__qualname__", None), getattr(getattr(value, "__code__", None), "co_code", None)
        return value if isinstance(value, torch.dtype) or is_literal(value) else type(value).__qualname__

    ignored = {*vars(nn.Module()), "forward", "_get_logits_processor", "generation_config"}
    facts = [
        VERSION,
        [(package, version(package)) for package in packages],
        [code.read_bytes() if isinstance(code, Path) else code for code in files],
        [
            (path, type(one).__qualname__, [(k, summary(v)) for k, v in sorted(vars(one).items()) if k not in ignored])
            for path, one in modules
        ],
        [(name, summary(tensor)) for name, tensor in tensors_of(root)],
        pytree.tree_map(summary, options),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:40]


def source_of(kind: type) -> Path | bytes:
    """A class that was typed at a prompt has only its bytecode."""
    with suppress(TypeError, OSError):
        if (path := Path(inspect.getfile(kind))).is_file():
            return path
    return b"".join(marshal.dumps(one.__code__, 2) for one in vars(kind).values() if inspect.isfunction(one))


def checksum(tensor: Tensor) -> Any:
    """Of each mebibyte, which is as fast as memory can be read."""
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return [checksum(getattr(tensor, name)) for name in names], context
    data = tensor.detach().to_dense().contiguous().view(-1).view(torch.uint8)
    return tensor.dtype, tensor.shape, [zlib.crc32(_C.bytes_of(part)) for part in data.split(1 << 20) if len(part)]
