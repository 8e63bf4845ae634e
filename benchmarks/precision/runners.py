"""Each precision of stillrun, and each peer as its manual advises."""

import copy
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import stillrun
from benchmarks import artifacts
from benchmarks.precision.subjects import Inputs, Subject
from stillrun._bench import peers
from stillrun._bench.timing import Job
from stillrun._support.call import Call

# Gives the job for any inputs of the subject's shapes.
Prepared = Callable[[Inputs], Job]

FLAGS = torch.cpu.get_capabilities()
HAS_VNNI = bool(FLAGS.get("avx512_vnni") or FLAGS.get("avx_vnni"))
HAS_BFLOAT16 = bool(FLAGS.get("avx512_bf16"))


def ours(subject: Subject, precision: Any, calibrates: bool = False) -> Prepared:
    calibration = subject.calibration if calibrates else None
    fast = stillrun.compile(subject.model, subject.calibration[0], precision=precision, calibration=calibration)
    return partial(Job, fast)


def eager_bfloat16(subject: Subject) -> Prepared:
    model = copy.deepcopy(subject.model).bfloat16()
    return lambda inputs: Job(model, tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs))


def quantized_file(subject: Subject, tool: str, suffix: str, write: Callable[[Path, Path], None]) -> Path:
    source = artifacts.onnx_file(subject.model, subject.calibration[0])
    inputs = sum(float(x.double().sum()) for each in subject.calibration for x in each)
    name = artifacts.fingerprint(subject.model, subject.calibration[0], tool, version(tool), HAS_VNNI, inputs)
    return artifacts.cached(name + suffix, partial(write, source))


def feeds(subject: Subject, source: Path) -> list[dict[str, Any]]:
    names = [slot.name for slot in peers.import_peer("onnx").load(source).graph.input]
    return [{name: x.numpy() for name, x in zip(names, inputs, strict=True)} for inputs in subject.calibration]


def onnx_runtime_int8(subject: Subject) -> Prepared:
    """Dynamic for a transformer, and static for a convolutional network. Without VNNI its sums would saturate."""

    def write(source: Path, path: Path) -> None:
        quantization = peers.import_peer("onnxruntime.quantization")
        prepared, settings = path.with_name("prepared.onnx"), {"per_channel": True, "reduce_range": not HAS_VNNI}
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        if subject.is_transformer:
            quantization.quantize_dynamic(prepared, path, op_types_to_quantize=["MatMul", "Gather"], **settings)
        else:
            reader = SimpleNamespace(get_next=partial(next, iter(feeds(subject, source)), None))
            quantization.quantize_static(
                prepared, path, reader, activation_type=quantization.QuantType.QUInt8, **settings
            )

    job = peers.onnx_runtime(quantized_file(subject, "onnxruntime", ".onnx", write), Call.of(subject.unseen[0]))
    outputs, feed = job.args
    return lambda inputs: Job(job.function, (outputs, {name: x.numpy() for name, x in zip(feed, inputs, strict=True)}))


def open_vino(path: Path, subject: Subject, floats: str) -> Prepared:
    job = peers.open_vino(path, Call.of(subject.unseen[0]), floats)
    return lambda inputs: Job(job.function, tuple(x.numpy() for x in inputs))


def open_vino_int8(subject: Subject) -> Prepared:
    def write(source: Path, folder: Path) -> None:
        openvino, nncf = peers.import_peer("openvino"), peers.import_peer("nncf")
        kind = nncf.ModelType.TRANSFORMER if subject.is_transformer else None
        model = nncf.quantize(openvino.convert_model(source), nncf.Dataset(feeds(subject, source)), model_type=kind)
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    return open_vino(
        quantized_file(subject, "nncf", "", write) / "model.xml", subject, "bf16" if HAS_BFLOAT16 else "f32"
    )


def open_vino_bfloat16(subject: Subject) -> Prepared:
    if not HAS_BFLOAT16:
        raise RuntimeError("this CPU has no bfloat16 instructions, and an emulation of them is no peer")
    return open_vino(artifacts.onnx_file(subject.model, subject.calibration[0]), subject, "bf16")


RUNNERS: dict[str, Callable[[Subject], Prepared]] = {
    "float32": partial(ours, precision=None),
    "bfloat16": partial(ours, precision="bfloat16"),
    "int8": partial(ours, precision="int8"),
    "int8-calibrated": partial(ours, precision="int8", calibrates=True),
    "int4": partial(ours, precision="int4"),
    "eager-bfloat16": eager_bfloat16,
    "openvino-bfloat16": open_vino_bfloat16,
    "onnxruntime-int8": onnx_runtime_int8,
    "openvino-int8": open_vino_int8,
}
