"""A compiled model, as a module of PyTorch."""

import io
import os
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from stillrun import _C
from stillrun._model.layout import ATTRIBUTE, NAMES, Layout


@dataclass(frozen=True)
class Stats:
    """What a model has done since it was made, and the memory that it holds now."""

    calls: int
    plan_hits: int
    plan_misses: int
    plans: int
    plan_bytes: int
    arena_bytes: int
    weight_bytes: int
    precision: str = "float32"  # that which was asked for, or else the narrowest of the weights
    error: float | None = None  # that `compile` or `load` measured when it reduced the precision


class StandIn:
    """What TorchScript sees of a model: a module whose methods call it. It is made when first asked for."""

    def __init__(self, engine: _C.Engine) -> None:
        self.engine = engine

    @cached_property
    def module(self) -> Any:
        return torch.jit._recursive.wrap_cpp_module(self.engine.stand_in())


class Method(_C.Caller):
    """One method of a model."""

    def __init__(self, stand_in: StandIn, name: str) -> None:
        self._stand_in, self._name = stand_in, name
        stand_in.engine.bind(self, name)

    def _call_slowly(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._stand_in.module._c._get_method(self._name)(*args, **kwargs)  # which a trace records


class Model(_C.Caller, torch.jit.ScriptModule):
    """A compiled model. Call it as you would the original, from any number of threads.

    It is an `nn.Module` with no parameters, and the original's other exported methods are attributes of it.
    """

    # Scripting or tracing a parent takes a ScriptModule as it is, by its `_c`, and so leaves the parent unchanged.
    _disable_script_meta = True

    def __init__(self, engine: _C.Engine, layout: Layout | None = None, plain_results: bool = False) -> None:
        torch.jit.ScriptModule.__init__(self)
        self.training = False
        self._engine = engine
        self._error: float | None = None
        self._stand_in = StandIn(engine)
        engine.bind(self, "forward")
        self.forward = Method(self._stand_in, "forward")
        self._layout = layout or next((Layout.parse(text, plain_results) for text in engine.attribute(ATTRIBUTE)), None)
        if self._layout:
            self.forward = self._layout.wrap(self.forward)
            _C.Engine.divert(self, not self._layout.changes_nothing([one.name for one in engine.schema().arguments]))
        for name in engine.methods():
            if name not in dir(self):
                setattr(self, name, Method(self._stand_in, name))
            elif name != "forward":
                message = f"stillrun: '{name}' is taken, so call that method as model.handle.call('{name}', arguments)"
                warnings.warn(message, stacklevel=3)

    def __getattr__(self, name: str) -> Any:
        """A script's numbers, strings and containers of those can be read, as they are now."""
        for value in self._engine.attribute(name) if "_engine" in vars(self) else ():
            if name not in (ATTRIBUTE, NAMES):
                return value
        return super().__getattr__(name)

    @property
    def handle(self) -> torch.ScriptObject:
        """The model as a `torch.classes.stillrun.Model`, for `torch.ops.stillrun.run` and for TorchScript."""
        return self._engine.handle()

    def explain(self, /, *args: Any, **kwargs: Any) -> _C.Report:
        """Tell what a call with these arguments does. It runs on copies, so it changes no argument and no state."""
        return self._engine.report(*self._arguments(args, kwargs), False)

    def profile(self, /, *args: Any, **kwargs: Any) -> _C.Report:
        """Like `explain`, with the time and the share of each step, from a quarter of a second of calls."""
        return self._engine.report(*self._arguments(args, kwargs), True)

    def save(
        self, path: str | os.PathLike[str] | IO[bytes], *, packed: bool = True, _extra_files: object = None
    ) -> None:
        """Write the model, its current state and its options, for `stillrun.load` and for C++ on any CPU.

        `path` has the old contents or the new, never a part. It may also be a file object that is open for writing.
        The file is in format 2, which loads in milliseconds. For a model that came from a script and has no rounded
        weights, `packed=False` writes a TorchScript archive instead.
        """
        if _extra_files:  # torch.jit.save passes them
            raise TypeError("stillrun: a saved model holds no extra files")
        if isinstance(path, str | bytes | os.PathLike):
            self._engine.save(os.fsdecode(path), bool(packed))
        else:
            write_all(path, self._engine.to_bytes(bool(packed)))

    def stats(self) -> Stats:
        """Count calls, plans and bytes."""
        return Stats(**self._engine.stats(), precision=self._engine.precision(), error=self._error)

    def trim(self) -> None:
        """Give the memory of plans and idle frames back to the system. Calls may be running."""
        self._engine.trim()

    # A call skips nn.Module's, which takes longer than a small model, until there is a hook for it to run.

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        _C.Engine.divert(self, True)
        return super().register_forward_pre_hook(*args, **kwargs)

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        _C.Engine.divert(self, True)
        return super().register_forward_hook(*args, **kwargs)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self._layout.flatten(args, kwargs), {}) if self._layout else (args, kwargs)

    def _call_slowly(self, /, *args: Any, **kwargs: Any) -> Any:
        return nn.Module.__call__(self, *args, **kwargs)

    @property
    def _c(self) -> Any:
        return self._stand_in.module._c

    @property
    def _concrete_type(self) -> Any:
        return self._stand_in.module._concrete_type

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (self._engine.to_bytes(True), bool(self._layout and self._layout.is_plain))

    def __copy__(self) -> "Model":
        return Model(self._engine, self._layout)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return Model(self._engine.clone(), self._layout)


def write_all(file: IO[bytes], data: bytes) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "write"):
        raise TypeError(f"stillrun: save takes a path or a file that is open in binary mode, but got {file!r}")
    rest = memoryview(data)
    while rest:
        count = file.write(rest)  # An unbuffered file may take only a part.
        if not count and isinstance(file, io.RawIOBase):
            raise BlockingIOError("stillrun: the file took only a part of the model, and would block")
        rest = rest[count or len(rest) :]
    if hasattr(file, "flush"):
        file.flush()


def unpickle(archive: bytes, plain_results: bool = False) -> Model:
    """Stored pickles name this function, so it keeps its name and its place."""
    return Model(_C.Engine.from_bytes(archive, "a pickled model", {}, True), plain_results=plain_results)
