"""What it costs to get to the first answer: compile's memory, a load's time and memory, and compile's time."""

import gc
import statistics
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any

import torch

import stillrun
from benchmarks.machine import cpu_name
from benchmarks.pretrained import text_model
from benchmarks.workloads import build
from benchmarks.zoo import ZOO
from stillrun._bench import peers
from stillrun._bench.answers import flat, require_same
from stillrun._support.call import Call

BERT = "google-bert/bert-base-uncased"
ROUNDS = 5


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (1,)) as process:
        return process.submit(function, *args).result()


def memory(field: str) -> int:
    gc.collect()
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def compile_bert(folder: Path) -> tuple[int, int, int]:
    """Writes the files. Gives the weights' bytes, and what compiling and one call add at the peak and for good."""
    model, args = text_model(BERT, "AutoModel")
    weights = sum(weight.nbytes for weight in model.parameters())
    with torch.no_grad():
        torch.save((args, model.eval()(*args)), folder / "call.pt")
        sum(weight.sum() for weight in model.parameters())  # They are mapped, and count once they have been read.
    stillrun.compile(torch.nn.Linear(2, 2).eval(), torch.ones(2, 2))  # for the imports
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    fast = stillrun.compile(model, args)
    fast(*args)
    peak, kept = memory("VmHWM") - before, memory("VmRSS") - before
    fast.save(folder / "model.stillrun", packed=True)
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


def seconds_of(function: Callable[..., Any], *args: Any) -> float:
    start = process_time()
    with torch.no_grad():
        function(*args)
    return process_time() - start


def report_compile_times() -> None:
    stillrun.compile(torch.nn.Linear(2, 2).eval(), torch.ones(2, 2))
    ratios = []
    for name in ZOO:
        export, compile = (seconds_of(function, *build(name)) for function in (torch.export.export, stillrun.compile))
        ratios.append(compile / export)
        print(f"{name}: compile takes {compile:.1f} s, or {ratios[-1]:.1f} static exports", flush=True)
    print(f"The median is {statistics.median(ratios):.1f} static exports")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"{cpu_name()}, one thread")
    report_bert()
    report_compile_times()
