"""The memory and the time that `compile` takes, and those of a saved model's first answer."""

import statistics
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

import stillrun
from benchmarks.pretrained import text_model
from benchmarks.startup.processes import forget_peak, in_fresh_process, memory, seconds_of
from benchmarks.workloads import build
from benchmarks.zoo import ZOO
from stillrun._bench import peers
from stillrun._bench.answers import flat, require_same
from stillrun._support.call import Call

BERT = "google-bert/bert-base-uncased"
ROUNDS = 5


def compile_bert(folder: Path) -> tuple[int, int, int]:
    """Writes the files. Gives the weights' bytes, and what compiling and one call add at the peak and for good."""
    model, args = text_model(BERT, "AutoModel")
    weights = sum(weight.nbytes for weight in model.parameters())
    with torch.no_grad():
        torch.save((args, model.eval()(*args)), folder / "call.pt")
        sum(weight.sum() for weight in model.parameters())  # They are mapped, and count once they have been read.
    stillrun.compile(torch.nn.Linear(2, 2).eval(), torch.ones(2, 2))  # for the imports
    forget_peak()
    before = memory("VmRSS")
    fast = stillrun.compile(model, args)
    fast(*args)
    peak, kept = memory("VmHWM") - before, memory("VmRSS") - before
    fast.save(folder / "model.stillrun")
    peers.write_onnx(model, Call.of(args), folder / "model.onnx")
    return weights, peak, kept


def first_answer(path: Path) -> tuple[float, int]:
    """The seconds from opening the file, and the growth of the process's private memory."""
    args, expected = torch.load(path.with_name("call.pt"))
    peers.import_peer("onnxruntime")
    before, start = memory("RssAnon"), perf_counter()
    function, args = peers.onnx_runtime(path, Call.of(args)) if path.suffix == ".onnx" else (stillrun.load(path), args)
    answer = function(*args)
    seconds, grown = perf_counter() - start, memory("RssAnon") - before
    require_same(flat(answer), flat(expected), "result")
    return seconds, grown


def report_bert() -> None:
    with TemporaryDirectory() as folder:
        weights, peak, kept = in_fresh_process(compile_bert, Path(folder))
        print(f"{BERT}, {weights / 2**20:.0f} MB: compile peaks at {peak / weights:.2f}x, keeps {kept / weights:.2f}x")
        names = ("model.stillrun", "model.onnx")
        rounds = [[in_fresh_process(first_answer, Path(folder, name)) for name in names] for _ in range(ROUNDS)]
    for name, runs in zip(names, zip(*rounds, strict=True), strict=True):
        seconds, grown = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: first answer after {seconds * 1e3:.0f} ms, private memory grows by {grown / weights:.2f}x")


def report_compile_times() -> None:
    stillrun.compile(torch.nn.Linear(2, 2).eval(), torch.ones(2, 2))
    ratios = []
    for name in ZOO:
        export, compile = (seconds_of(function, *build(name)) for function in (torch.export.export, stillrun.compile))
        ratios.append(compile / export)
        print(f"{name}: compile takes {compile:.1f} s, or {ratios[-1]:.1f} static exports", flush=True)
    print(f"The median is {statistics.median(ratios):.1f} static exports, and the most {max(ratios):.1f}")
