"""The ways to run a model: stillrun, and each peer called at its fastest."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

import stillrun
from benchmarks import artifacts
from benchmarks.pretrained import LibraryModel
from stillrun._bench import peers
from stillrun._bench.timing import Job
from stillrun._compat import torchscript as jit
from stillrun._support.call import Call

Runner = Callable[[nn.Module, tuple[Tensor, ...]], Job]


def torchscript(model: nn.Module, args: tuple[Tensor, ...]) -> Any:
    """Most libraries' models do not script."""
    return jit.trace(model, args, check_trace=False) if isinstance(model, LibraryModel) else jit.script(model)


def ours(model: nn.Module, args: tuple[Tensor, ...], linear: Literal["auto", "blas"]) -> Job:
    if isinstance(model, LibraryModel):
        return Job(stillrun.compile(model, args, linear=linear), args)
    return Job(stillrun.compile(torchscript(model, args), linear=linear), args)


def ours_exported(model: nn.Module, args: tuple[Tensor, ...]) -> Job:
    return Job(stillrun.compile(torch.export.export(model, args)), args)


def dynamo(model: nn.Module, args: tuple[Tensor, ...], backend: str, freeze: bool) -> Job:
    from torch._inductor import config

    # Dynamo keeps its graphs with the code of a function, and tries each in turn. So each runner gets code of its own.
    def forward(*inputs: Tensor) -> Any:
        return model(*inputs)

    forward.__code__ = forward.__code__.replace(co_name=f"forward_{id(model)}")
    options: Any = {"freeze": freeze} if backend == "stillrun" else None
    compiled = torch.compile(forward, backend=backend, options=options, dynamic=False, fullgraph=True)
    # Dynamo reads Inductor's setting too, when the first call compiles.
    with torch.inference_mode(), config.patch(freezing=freeze and backend == "inductor"):
        compiled(*args)
    return Job(compiled, args)


def eager(model: nn.Module, args: tuple[Tensor, ...]) -> Job:
    return Job(model, args)


def frozen(model: nn.Module, args: tuple[Tensor, ...]) -> Job:
    return peers.frozen(torchscript(model, args), Call.of(args))


def optimized(model: nn.Module, args: tuple[Tensor, ...]) -> Job:
    return Job(jit.optimize_for_inference(torchscript(model, args)).forward, args)


def static_runtime(model: nn.Module, args: tuple[Tensor, ...]) -> Job:
    return peers.static_runtime(torchscript(model, args), Call.of(args))


def aot_inductor(model: nn.Module, args: tuple[Tensor, ...], freezing: bool) -> Job:
    return peers.aot_inductor(artifacts.aoti_package(model, args, freezing), Call.of(args))


def onnx_runtime(model: nn.Module, args: tuple[Tensor, ...]) -> Job:
    return peers.onnx_runtime(artifacts.onnx_file(model, args), Call.of(args))


def open_vino(model: nn.Module, args: tuple[Tensor, ...]) -> Job:
    return peers.open_vino(artifacts.onnx_file(model, args), Call.of(args))


DIRECT: dict[str, Runner] = {
    "stillrun": partial(ours, linear="auto"),
    "stillrun-blas": partial(ours, linear="blas"),
    "stillrun-export": ours_exported,
}
TORCH_PEERS: dict[str, Runner] = {
    "eager": eager,
    "ts-frozen": frozen,
    "ts-optimized": optimized,
    "static-runtime": static_runtime,
}
COMPILED_PEERS: dict[str, Runner] = {
    "aoti": partial(aot_inductor, freezing=False),
    "aoti-frozen": partial(aot_inductor, freezing=True),
    "onnxruntime": onnx_runtime,
    "openvino": open_vino,
}
BACKENDS: dict[str, Runner] = {
    "stillrun-backend": partial(dynamo, backend="stillrun", freeze=False),
    "stillrun-backend-frozen": partial(dynamo, backend="stillrun", freeze=True),
    "inductor": partial(dynamo, backend="inductor", freeze=False),
    "inductor-frozen": partial(dynamo, backend="inductor", freeze=True),
}
RUNNERS = DIRECT | TORCH_PEERS | COMPILED_PEERS | BACKENDS
OURS = {name for name in RUNNERS if name.startswith("stillrun")}
RUNNER_GROUPS = {
    "builtin": DIRECT | TORCH_PEERS,
    "backends": BACKENDS,
    "peers": TORCH_PEERS | COMPILED_PEERS,
    "compiled": COMPILED_PEERS,
}
