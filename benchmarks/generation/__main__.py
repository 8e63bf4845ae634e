"""Times `generate` and `stillrun serve` beside llama.cpp and CTranslate2."""

import argparse
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from benchmarks import machine
from benchmarks.generation.clients import report_servers
from benchmarks.generation.decoders import FORMS, Case, report
from benchmarks.generation.whisper import report_whisper
from benchmarks.precision.language import LANGUAGE_MODEL
from benchmarks.pretrained import LLAMA_1B

MODELS = ("small", "large", "whisper", "server")


def report_small(precisions: Sequence[str], rounds: int) -> dict[str, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    prompt = tokenizer(" ".join(topics["execmodel"].split()), return_tensors="pt").input_ids[:, :128]
    return report(LANGUAGE_MODEL, model, [Case(prompt, 64, rounds)], precisions, rounds)


def report_large(precisions: Sequence[str], rounds: int) -> None:
    """llama.cpp takes most of a minute over a long prompt, so those are read once."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16)
    shapes = {(1, 128): 3, (1, 2048): 1, (8, 128): 1}
    cases = [Case(torch.randint(model.config.vocab_size, shape), 8, readings) for shape, readings in shapes.items()]
    report("Llama-3.2-1B's shape", model.eval(), cases, [name for name in precisions if name != "float32"], rounds)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--precisions", nargs="+", default=list(FORMS), choices=list(FORMS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1], help="a run for each (default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="to take the median of (default: %(default)s)")
    parser.add_argument("--json", type=Path, default=Path("build/generation.json"), help="(default: %(default)s)")
    options = parser.parse_args(argv)
    results = {}
    for threads in options.threads:
        torch.set_num_threads(threads)
        print(f"{machine.cpu_name()}, {threads} thread(s)")
        if "small" in options.models:
            results[threads] = report_small(options.precisions, options.rounds)
        if "large" in options.models:
            report_large(options.precisions, options.rounds)
        if "whisper" in options.models:
            report_whisper(options.rounds)
        if "server" in options.models:
            report_servers(options.rounds)
    if results:
        options.json.write_text(json.dumps({"cpu": machine.cpu_name(), "threads": results}, indent=2))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    main()
