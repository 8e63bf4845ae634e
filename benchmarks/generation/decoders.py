"""Times reading a prompt and decoding, for stillrun through `generate` and for llama.cpp's bare `llama_decode`."""

import copy
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
import transformers
from tabulate import tabulate
from torch import Tensor

import stillrun
from benchmarks.generation.llama import Llama
from stillrun._bench.answers import Failure
from stillrun._bench.rounds import take_turns

# Each of our precisions, its mark, and the most that a runner's log-probabilities may diverge from eager's.
FORMS = {"float32": ("F32", 1e-3), "int8": ("Q8_0", 0.05), "int4": ("Q4_0", 0.4)}


class Clock(list[float]):
    """A streamer. It is given the prompt, and then each token."""

    def put(self, _: Tensor) -> None:
        self.append(perf_counter())

    def end(self) -> None:
        pass


class Ours:
    def __init__(self, model: Any, prompts: Tensor, new: int) -> None:
        self.model, self.prompts, self.new = model, prompts, new
        self.read()  # for its graphs and plans
        self.decode()
        graphs = stillrun.status(model).graphs
        self.weight_bytes = max(graph.model.stats().weight_bytes for graph in graphs)

    def generate(self, tokens: Tensor, new: int) -> tuple[Any, Clock]:
        options = {"do_sample": False, "eos_token_id": None, "output_logits": new == 1, "return_dict_in_generate": True}
        given = {"attention_mask": torch.ones_like(tokens), "past_key_values": self.cache, "streamer": Clock()}
        return self.model.generate(tokens, max_new_tokens=new, **options, **given), given["streamer"]

    def read(self) -> float:
        self.cache, start = transformers.DynamicCache(), perf_counter()
        self.first, clock = self.generate(self.prompts, 1)
        return clock[1] - start

    def decode(self) -> float:
        _, clock = self.generate(self.first.sequences, self.new + 1)
        self.cache.crop(-self.new - 1)
        return (clock[-1] - clock[1]) / self.new

    def logits(self) -> Tensor:
        return torch.as_tensor(self.first.logits[0][-1])


class Theirs:
    def __init__(self, llama: Llama, prompts: Tensor, new: int) -> None:
        self.llama, self.prompts, self.new = llama, prompts.tolist(), new
        self.logits, self.weight_bytes = llama.logits, llama.path.stat().st_size
        llama.decode([row[:2] for row in self.prompts], 0)  # It brings the file's pages in.

    def read(self) -> float:
        self.llama.crop(0)
        return self.llama.decode(self.prompts, 0)

    def decode(self) -> float:
        self.llama.crop(length := len(self.prompts[0]))
        steps = [[[row[i]] for row in self.prompts] for i in range(self.new)]
        return statistics.mean(self.llama.decode(rows, length + i) for i, rows in enumerate(steps))


@dataclass(frozen=True)
class Case:
    prompts: Tensor
    new: int  # tokens in each round
    readings: int  # of the prompts


def bandwidth() -> float:
    """The bytes a second at which ATen sums an array that no cache holds."""
    data = torch.ones(1 << 28)

    def seconds() -> float:
        start = perf_counter()
        data.sum()
        return perf_counter() - start

    return data.nbytes / min(seconds() for _ in range(7))


def divergence(logits: Tensor, exact: Tensor) -> float:
    return float((exact.softmax(0) * (exact.log_softmax(0) - logits.log_softmax(0))).sum())


def medians(runners: Mapping[str, Any], rounds: int, turn: Callable[[Any], float]) -> dict[str, float]:
    found = {}
    for name, times in take_turns(runners, range(rounds), lambda name: [turn(runners[name])]).items():
        if isinstance(times, Failure):
            raise SystemExit(f"{name} failed: {times.reason}")
        found[name] = statistics.median(times)
    return found


def contest(model: Any, fast: Any, precision: str, case: Case, exact: Tensor, rounds: int) -> list[dict[str, Any]]:
    """Gives a row for stillrun, and one for llama.cpp with and without flash attention."""
    (form, most), (rows, length) = FORMS[precision], case.prompts.shape
    runners: dict[str, Ours | Theirs] = {f"stillrun {precision}": Ours(fast, case.prompts, case.new)}
    with ExitStack() as stack:
        for is_flash in (False, True):
            llama = stack.enter_context(closing(Llama(model, form, is_flash, rows, length + case.new)))
            runners[f"llama.cpp {form}{', flash' * is_flash}"] = Theirs(llama, case.prompts, case.new)
        reading = medians(runners, case.readings, lambda runner: runner.read())
        errors = {name: divergence(runner.logits(), exact) for name, runner in runners.items()}
        if wrong := [name for name, error in errors.items() if not error < most]:
            raise SystemExit(f"{wrong[0]} does not give eager's answer")
        step = medians(runners, rounds, lambda runner: runner.decode())
    return [
        {
            "name": name,
            "prompt": rows * length / reading[name],
            "decode": rows / step[name],
            "GB/s": runner.weight_bytes / step[name] / 1e9,
            "divergence": errors[name],
        }
        for name, runner in runners.items()
    ]


def report(title: str, model: Any, cases: Sequence[Case], precisions: Sequence[str], rounds: int) -> dict[str, Any]:
    """Prints a table for each case. Gives, for the first, the rows of stillrun and of the peer that decodes faster."""
    exact = [model(case.prompts[-1:], logits_to_keep=1).logits[0, 0].float() for case in cases]
    pairs: dict[str, Any] = {}
    for precision in precisions:
        fast = stillrun.accelerate(copy.deepcopy(model), precision=precision, strict=True)  # type: ignore[arg-type]
        for case, logits in zip(cases, exact, strict=True):
            own, *peers = rows = contest(model, fast, precision, case, logits, rounds)
            pairs.setdefault(precision, (own, max(peers, key=lambda peer: peer["decode"])))
            reading, decoding = (own[part] / max(peer[part] for peer in peers) for part in ("prompt", "decode"))
            memory = bandwidth() / 1e9
            print(f"\n{title}, {len(case.prompts)} x {case.prompts.shape[1]} tokens. Speeds are tokens a second.\n")
            print(tabulate(rows, "keys", floatfmt=".4g"))
            print(f"\nThe prompt {reading:.2f}x and decoding {decoding:.2f}x, which reads the weights at ", end="")
            print(f"{own['GB/s'] / memory:.0%} of the {memory:.1f} GB/s at which ATen sums memory", flush=True)
    return pairs
