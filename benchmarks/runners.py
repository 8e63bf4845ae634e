"""The ways to run a model: stillrun, and each peer called at its fastest."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import artifacts
from benchmarks.pretrained import FirstOutput


class Call(NamedTuple):
    """`function(*args)` runs the model once. No wrapper stands between: one would cost as much as a small model."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


Runner = Callable[[nn.Module, tuple[Tensor, ...]], Call]


def torchscript(model: nn.Module, args: tuple[Tensor, ...]) -> Any:
    """Hugging Face's models do not script."""
    return (
        torch.jit.trace(model, args, check_trace=False) if isinstance(model, FirstOutput) else torch.jit.script(model)
    )


def ours(model: nn.Module, args: tuple[Tensor, ...], linear: Literal["auto", "blas"]) -> Call:
    import stillrun  # here, so that the peers can be timed without a build

    return Call(stillrun.compile(torchscript(model, args), linear=linear), args)


def ours_exported(model: nn.Module, args: tuple[Tensor, ...]) -> Call:
    import stillrun

    return Call(stillrun.compile(torch.export.export(model, args)), args)


def dynamo(model: nn.Module, args: tuple[Tensor, ...], backend: str, freeze: bool) -> Call:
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
    return Call(compiled, args)


def eager(model: nn.Module, args: tuple[Tensor, ...]) -> Call:
    return Call(model, args)


def frozen(model: nn.Module, args: tuple[Tensor, ...]) -> Call:
    return Call(torch.jit.freeze(torchscript(model, args)).forward, args)


def optimized(model: nn.Module, args: tuple[Tensor, ...]) -> Call:
    return Call(torch.jit.optimize_for_inference(torchscript(model, args)).forward, args)


def static_runtime(model: nn.Module, args: tuple[Tensor, ...]) -> Call:
    return Call(torch._C._jit_to_static_module(torchscript(model, args)._c), args)


def aot_inductor(model: nn.Module, args: tuple[Tensor, ...], freezing: bool) -> Call:
    from torch._inductor import aoti_load_package

    package = aoti_load_package(str(artifacts.aoti_package(model, args, freezing)), run_single_threaded=True)
    return Call(package.loader.run, (list(args),))


def onnx_runtime(model: nn.Module, args: tuple[Tensor, ...]) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.inter_op_num_threads = 1
    # Threads that spin on after a call would slow the next runner.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(artifacts.onnx_file(model, args), options, ["CPUExecutionProvider"])
    feed = {slot.name: arg.numpy() for slot, arg in zip(session.get_inputs(), args, strict=True)}
    return Call(session.run, ([slot.name for slot in session.get_outputs()], feed))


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
