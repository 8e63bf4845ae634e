"""The other ways to run a model, each called at its fastest."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from stillrun._bench.timing import Job
from stillrun._compat import torchscript as jit
from stillrun._support.call import Call


def frozen(script: Any, call: Call) -> Job:
    return Job.of(jit.freeze(script).forward, call)


def static_runtime(script: Any, call: Call) -> Job:
    return Job.of(torch._C._jit_to_static_module(script._c), call)


def write_aoti(program: ExportedProgram, path: Path, freezing: bool) -> None:
    from torch._inductor import aoti_compile_and_package, cpu_vec_isa

    if not cpu_vec_isa.pick_vec_isa():
        raise RuntimeError("Inductor finds no vector instructions, and its scalar code would be no fair peer")
    with torch.no_grad():
        aoti_compile_and_package(program, package_path=str(path), inductor_configs={"freezing": freezing})


def aot_inductor(path: Path, call: Call) -> Job:
    from torch._inductor import aoti_load_package

    package = aoti_load_package(str(path), run_single_threaded=True)
    return Job(package.loader.run, (call.tensors(),))


def turn_telemetry_off() -> None:
    """The peers report to their makers by default. Only this stops it all, and only before the import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # OpenVINO then does without.


def import_peer(name: str) -> Any:
    turn_telemetry_off()
    return import_module(name)


def write_onnx(model: Any, call: Call, path: Path) -> None:
    turn_telemetry_off()  # The exporter may import it.
    torch.onnx.export(model, call.args, path, kwargs=call.kwargs, external_data=False, verbose=False)


def onnx_runtime(path: Path, call: Call) -> Job:
    onnxruntime = import_peer("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.inter_op_num_threads = 1
    options.log_severity_level = 3  # errors only
    # Threads that spin on after a call would slow the next runner.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), call.tensors(), strict=True)}
    return Job(session.run, ([slot.name for slot in session.get_outputs()], feed))


def open_vino(path: Path, call: Call, floats: str = "f32") -> Job:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": floats,  # By itself it would pick bfloat16 where the CPU has that.
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the other runners use too.
    }
    request = import_peer("openvino").Core().compile_model(path, "CPU", settings).create_infer_request()

    def infer(*arrays: Any) -> Any:
        return request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()

    return Job(infer, tuple(x.numpy() for x in call.tensors()))
