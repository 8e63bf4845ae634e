"""Gives a user's model the form that each peer needs. What changes form is fixed to the shapes of one call."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from stillrun._bench import peers
from stillrun._bench.timing import Job
from stillrun._compat import torchscript as jit
from stillrun._support.call import Call
from stillrun._trees import leaves
from stillrun._verify.originals import copy_of, is_script, layout_of


class TensorsOnly(nn.Module):
    """A model that takes and gives tensors alone, as every exporter can handle. The other arguments are constants."""

    def __init__(self, model: Any, call: Call) -> None:
        super().__init__()
        self.model, self.call = model, call
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(given), tuple(self.call))
        numbers = (x for x in leaves(self.model(*args, **kwargs)) if isinstance(x, Tensor | int | float))
        return tuple(x if isinstance(x, Tensor) else torch.tensor(x) for x in numbers)


def flattened(original: Any, call: Call) -> tuple[TensorsOnly, Call]:
    return TensorsOnly(copy_of(original), call), Call(tuple(call.tensors()), {})


def as_script(original: Any, call: Call) -> tuple[Any, Call]:
    if not is_script(original):
        return traced(original, call)
    layout = layout_of(original)
    script = copy_of(original)
    if hasattr(script, "training"):  # A frozen one has none.
        script.eval()
    return script, Call(layout.flatten(*call), {}) if layout else call


def traced(original: Any, call: Call) -> tuple[Any, Call]:
    model, flat_call = flattened(original, call)
    before = [buffer.clone() for buffer in model.buffers()]
    with torch.no_grad():
        script = jit.trace(model, copy.deepcopy(flat_call.args), check_trace=False)
        for buffer, value in zip(script.buffers(), before, strict=True):  # Tracing has run the model.
            buffer.copy_(value)
    return script.eval(), flat_call


def as_program(original: Any, call: Call) -> tuple[ExportedProgram, Call]:
    if is_script(original) or isinstance(original, torch.jit.ScriptFunction):
        from torch._export.converter import TS2EPConverter

        script, call = as_script(original, call)
        return TS2EPConverter(script, *copy.deepcopy(call)).convert(), call
    model, call = flattened(original, call)
    with torch.no_grad():
        return torch.export.export(model, call.args), call


def frozen(original: Any, call: Call) -> Job:
    return peers.frozen(*as_script(original, call))


def static_runtime(original: Any, call: Call) -> Job:
    return peers.static_runtime(*as_script(original, call))


def aot_inductor(original: Any, call: Call) -> Job:
    program, call = as_program(original, call)
    with TemporaryDirectory() as folder:
        peers.write_aoti(program, Path(folder, "model.pt2"), freezing=True)
        return peers.aot_inductor(Path(folder, "model.pt2"), call)


def from_onnx(package: str, start: Callable[[Path, Call], Job], original: Any, call: Call) -> Job:
    peers.import_peer(package)  # Its absence should show before the slow export.
    program, call = as_program(original, call)
    with TemporaryDirectory() as folder:
        peers.write_onnx(program, call, Path(folder, "model.onnx"))
        return start(Path(folder, "model.onnx"), call)


PEERS: dict[str, Callable[[Any, Call], Job]] = {
    "ts-frozen": frozen,
    "static-runtime": static_runtime,
    "onnxruntime": partial(from_onnx, "onnxruntime", peers.onnx_runtime),
    "openvino": partial(from_onnx, "openvino", peers.open_vino),
    "aoti": aot_inductor,
}
QUICK_PEERS = ("ts-frozen", "static-runtime")
