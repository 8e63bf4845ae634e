"""Times reading a prompt and decoding, for stillrun through `generate` and for llama.cpp's bare `llama_decode`."""

import argparse
import copy
import json
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import torch
import transformers
from tabulate import tabulate
from torch import Tensor

import stillrun
from benchmarks import machine
from benchmarks.generation.llama import Llama
from benchmarks.precision.language import LANGUAGE_MODEL
from stillrun._bench.answers import Failure
from stillrun._bench.rounds import take_turns

PROMPT, NEW = 128, 64

# Each of our precisions, its mark, and the most that a runner's log-probabilities may diverge from eager's.
FORMS = {"float32": ("F32", 1e-3), "int8": ("Q8_0", 0.05), "int4": ("Q4_0", 1.0)}


@dataclass(frozen=True)
class Runner:
    turn: Callable[[], list[float]]  # gives the seconds for the prompt, and for each token after the first
    logits: Tensor  # after the prompt
    weight_bytes: int


class Clock(list[float]):
    """A streamer. It is given the prompt, and then each token."""

    def put(self, _: Tensor) -> None:
        self.append(perf_counter())

    def end(self) -> None:
        pass


def through_generate(model: Any, prompt: Tensor, precision: Any) -> Runner:
    model = stillrun.accelerate(copy.deepcopy(model), precision=precision, strict=True) if precision else model

    def turn() -> list[float]:
        start = perf_counter()
        model.generate(prompt, do_sample=False, max_new_tokens=NEW, eos_token_id=None, streamer=(clock := Clock()))
        return [clock[1] - start, (clock[-1] - clock[1]) / (NEW - 1)]

    first = model.generate(prompt, do_sample=False, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    sizes = [graph.model.stats().weight_bytes for graph in stillrun.status(model).graphs] if precision else []
    return Runner(turn, first.logits[0][0], max(sizes, default=sum(x.nbytes for x in model.parameters())))


def through_llama(model: Any, prompt: Tensor, form: str, flash_attention: bool) -> Runner:
    llama, tokens = Llama(model, form, flash_attention), prompt[0].tolist()

    def turn() -> list[float]:
        llama.forget()
        start = perf_counter()
        llama.decode(tokens)
        middle = perf_counter()
        for token in tokens[: NEW - 1]:
            llama.decode([token])
        return [middle - start, (perf_counter() - middle) / (NEW - 1)]

    llama.decode(tokens)
    return Runner(turn, llama.logits(), llama.path.stat().st_size)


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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=list(FORMS), choices=list(FORMS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1], help="a run for each (default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="to take the median of (default: %(default)s)")
    parser.add_argument("--json", type=Path, default=Path("build/generation.json"), help="(default: %(default)s)")
    options = parser.parse_args(argv)
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    prompt = tokenizer(" ".join(topics["execmodel"].split()), return_tensors="pt").input_ids[:, :PROMPT]
    ours = {name: through_generate(model, prompt, name) for name in options.precisions}
    eager = through_generate(model, prompt, None)

    results = {}
    for threads in options.threads:
        torch.set_num_threads(threads)
        runners = {"eager": eager}
        for name in options.precisions:
            form, most = FORMS[name]
            peers = {
                f"llama.cpp {form}{', flash' * on}": through_llama(model, prompt, form, on) for on in (False, True)
            }
            runners |= (rivals := {f"stillrun {name}": ours[name]} | peers)
            if wrong := [one for one, runner in rivals.items() if not divergence(runner.logits, eager.logits) < most]:
                raise SystemExit(f"{wrong[0]} does not give eager's answer")
        results[threads] = report(runners, options.precisions, options.rounds)
    options.json.write_text(json.dumps({"cpu": machine.cpu_name(), "threads": results}, indent=2))


def report(runners: dict[str, Runner], precisions: Sequence[str], rounds: int) -> dict[str, Any]:
    """Prints the table. Gives, for each precision, the rows of stillrun and of the peer that decodes faster."""
    speeds = {}
    for name, times in take_turns(runners, range(rounds), lambda name: runners[name].turn()).items():
        if isinstance(times, Failure):
            raise SystemExit(f"{name} failed: {times.reason}")
        speeds[name] = PROMPT / statistics.median(times[::2]), 1 / statistics.median(times[1::2])
    rows: list[list[Any]] = [
        [name, *speeds[name], speeds[name][1] * one.weight_bytes / 1e9, divergence(one.logits, runners["eager"].logits)]
        for name, one in runners.items()
    ]
    threads = f"{torch.get_num_threads()} thread(s)"
    print(f"\n{machine.cpu_name()}, {threads}, which sum memory at {bandwidth() / 1e9:.1f} GB/s\n")
    print(tabulate(rows, ["runner", "prompt, tokens/s", "decode", "weights, GB/s", "divergence"], floatfmt=".3g"), "\n")
    pairs = {}
    named = [dict(zip(("name", "prompt", "decode", "GB/s", "divergence"), row, strict=True)) for row in rows]
    for name in precisions:
        (own,) = (row for row in named if row["name"] == f"stillrun {name}")
        peers = [row for row in named if row["name"].startswith(f"llama.cpp {FORMS[name][0]}")]
        reading, decoding = (own[part] / max(peer[part] for peer in peers) for part in ("prompt", "decode"))
        pairs[name] = own, max(peers, key=lambda peer: peer["decode"])
        print(f"{name} against {FORMS[name][0]}: the prompt {reading:.2f}x, decoding {decoding:.2f}x", flush=True)
    return pairs


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    main()
