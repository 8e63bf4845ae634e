"""The files that peers run. Each takes many seconds to make, so they are kept under build/."""

import hashlib
import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from benchmarks.machine import cpu_name
from stillrun._bench.peers import write_aoti, write_onnx
from stillrun._support.call import Call

FOLDER = Path(__file__).resolve().parent.parent / "build" / "peers"


def aoti_package(model: nn.Module, args: tuple[Tensor, ...], freezing: bool) -> Path:
    def compile_to(path: Path) -> None:
        with torch.no_grad():
            write_aoti(torch.export.export(model, args), path, freezing)

    # Inductor writes the instruction set and the thread count into its code.
    target = (cpu_name(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
    return cached(f"{fingerprint(model, args, freezing, target)}.pt2", compile_to)


def onnx_file(model: nn.Module, args: tuple[Tensor, ...]) -> Path:
    name = f"{fingerprint(model, args, version('onnxscript'))}.onnx"
    return cached(name, lambda path: write_onnx(model, Call(args, {}), path))


def fingerprint(model: nn.Module, args: tuple[Tensor, ...], *settings: object) -> str:
    """Changes with the model's code, layers and weights, the arguments' shapes, torch's version and the settings."""
    code = sorted(inspect.getsource(layer) for layer in set(map(type_before_parametrizations, model.modules())))
    shapes = [(arg.dtype, arg.shape) for arg in args]
    digest = hashlib.sha256(repr([code, model, shapes, torch.__version__, settings]).encode())
    for weight in model.state_dict().values():
        digest.update(weight.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def cached(name: str, write: Callable[[Path], None]) -> Path:
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=FOLDER) as scratch:  # an interrupted run leaves no half-written file
            write(Path(scratch, name))
            Path(scratch, name).rename(path)
    return path


def ctranslate2_folder(name: str) -> Path:
    """Of a model of Hugging Face, in float32. CTranslate2 rounds it as it loads."""
    converter = import_module("ctranslate2.converters").TransformersConverter(name)
    return cached(f"{name.replace('/', '--')}.{version('ctranslate2')}", lambda path: converter.convert(str(path)))
