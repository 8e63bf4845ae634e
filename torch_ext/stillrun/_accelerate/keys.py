"""Digests of all that a captured graph depends on, which are the same in every process."""

import gc
import hashlib
import inspect
import marshal
import zlib
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stillrun import _C
from stillrun._accelerate.forward import Forward
from stillrun._accelerate.weights import tensors_of
from stillrun._libraries import PROCESSORS

PLAIN = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device)
IGNORED = {*vars(nn.Module()), "forward", PROCESSORS, "generation_config"}


def digest(facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:40]


def key_of_code(root: nn.Module) -> str:
    classes = dict.fromkeys(base for module in root.modules() for base in type(module).__mro__)
    packages = {base: base.__module__.partition(".")[0] for base in classes}
    versions = [
        (name, version(name)) for name in sorted({"stillrun", "torch"} | {*packages.values()} & {"transformers"})
    ]
    files = dict.fromkeys(source_of(base) for base in classes if packages[base] not in ("torch", "builtins"))
    return digest([versions, [code.read_bytes() if isinstance(code, Path) else code for code in files]])


def key_of_attributes(root: nn.Module) -> str:
    """Modules and weights count by their names."""

    def attributes(module: nn.Module) -> Any:
        forward = vars(module).get("forward")
        own = {name: value for name, value in sorted(vars(module).items()) if name not in IGNORED}
        return type(module), own, forward.replaced if isinstance(forward, Forward) else forward

    digests = Digests({id(thing): (name, thing) for name, thing in (*root.named_modules(), *tensors_of(root))})
    return digest([(path, digests.of(attributes(module))) for path, module in root.named_modules()])


def key_of_values(*values: Any) -> str:
    return digest(Digests({}).of(values))


class Digests:
    def __init__(self, known: dict[int, tuple[str, object]]) -> None:
        self.known = known  # It holds each object, so that no other takes its identity.

    def of(self, value: Any) -> Any:
        if isinstance(value, PLAIN):
            return value
        if isinstance(value, tuple | list | dict) and not value:
            return type(value).__name__
        if id(value) not in self.known:
            self.known[id(value)] = "a cycle", value
            self.known[id(value)] = digest([type(value).__qualname__, self.contents(value)]), value
        return self.known[id(value)][0]

    def contents(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return checksum(value)
        if isinstance(value, Set):
            return sorted(repr(self.of(part)) for part in value)
        return [self.of(part) for part in parts_of(value)]


def parts_of(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if inspect.isclass(value) or inspect.ismodule(value):
        return [value.__name__]
    if hasattr(value, "to_json_string"):  # The configuration of a model of transformers.
        return value.to_json_string(use_diff=False), getattr(value, "_attn_implementation", None)
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value):
        variables = gc.get_referents(*value.__closure__ or ())
        return marshal.dumps(value.__code__, 2), value.__defaults__, value.__kwdefaults__, variables
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:  # A lock or an open file counts by its class.
        return ()
    return [recipe] if isinstance(recipe, str) else [list(x) if isinstance(x, Iterator) else x for x in recipe]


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
