"""One row of the results: a workload under every runner."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from benchmarks.check import Failure, check_output
from benchmarks.runners import OURS, Call, Runner
from benchmarks.timing import Timing, time_interleaved
from benchmarks.workloads import build

# A runner's first calls differ from its steady ones: TorchScript profiles and then optimises, others plan memory.
CHECKED_CALLS = 4

CHANGING_SHAPES = [(batch, length) for batch in range(1, 4) for length in range(2, 42)]
WARM_UP_SHAPE = (4, 42)


@dataclass(frozen=True)
class Row:
    workload: str
    results: dict[str, Timing | Failure]

    @property
    def times(self) -> dict[str, float]:
        return {name: result.median_us for name, result in self.results.items() if isinstance(result, Timing)}

    @property
    def failures(self) -> dict[str, Failure]:
        return {name: result for name, result in self.results.items() if isinstance(result, Failure)}

    @property
    def best_peer(self) -> str | None:
        return min((name for name in self.times if name not in OURS), key=self.times.__getitem__, default=None)

    def speedup_over(self, peer: str | None) -> float | None:
        """How many times faster stillrun is, if both have a time."""
        times = self.times
        return times[peer] / times["stillrun"] if peer in times and "stillrun" in times else None


def measure(
    workload: str, runners: Mapping[str, Runner], seconds: float, rounds: int, announce: Callable[[str], object]
) -> Row:
    """The time of a steady call, for each runner that gives eager's answer."""
    model, args = build(workload)
    expected = model(*args)
    calls: dict[str, Call] = {}
    failures: dict[str, Failure] = {}
    for name, runner in runners.items():
        announce(f"{workload}: preparing {name}")
        try:
            call = runner(*build(workload))  # a copy of its own, which no other runner can have changed
            with torch.inference_mode():
                for _ in range(CHECKED_CALLS):
                    check_output(call.function(*call.args), expected)
            calls[name] = call
        except Exception as error:
            failures[name] = Failure.of(error)

    announce(f"{workload}: timing")
    with torch.inference_mode():
        results = time_interleaved(calls, seconds, rounds) | failures
    return Row(workload, {name: results[name] for name in runners})


def measure_changing_shapes(runners: Mapping[str, Runner], rounds: int) -> Row:
    """The total time of one call of encoder_tiny at each of CHANGING_SHAPES, none of which the runner has seen."""
    model, _ = build("encoder_tiny_s16")
    warm_up = torch.randint(1000, WARM_UP_SHAPE)
    inputs = [torch.randint(1000, shape) for shape in random.Random(0).sample(CHANGING_SHAPES, len(CHANGING_SHAPES))]
    expected: list[Tensor] = [model(tokens) for tokens in inputs]

    def total_seconds(runner: Runner) -> float:
        function, _ = runner(model, (warm_up,))  # anew, so that it remembers no shape from the round before
        with torch.inference_mode():
            function(warm_up)  # work done once for the model, such as packing weights, is no cost of a new shape
            start = perf_counter()
            outputs = [function(tokens) for tokens in inputs]
            seconds = perf_counter() - start
        for output, reference in zip(outputs, expected, strict=True):
            check_output(output, reference)
        return seconds

    totals: dict[str, list[float]] = {name: [] for name in runners}
    failures: dict[str, Failure] = {}
    for _ in range(rounds):
        for name in [name for name in runners if name not in failures]:
            try:
                totals[name].append(total_seconds(runners[name]))
            except Exception as error:
                failures[name] = Failure.of(error)
    return Row("encoder_tiny", {name: failures.get(name) or Timing.of(totals[name]) for name in runners})
