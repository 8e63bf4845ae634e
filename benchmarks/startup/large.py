"""The time and the memory that a language model takes at int4, with `keep_eager=False`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
import transformers

import stillrun
from benchmarks.pretrained import LLAMA_1B
from benchmarks.startup.processes import forget_peak, in_fresh_process, memory
from benchmarks.startup.waits import SMOLLM

MB = 2**20


def generate(model: Any, length: int) -> Any:
    tokens = torch.randint(3, model.config.vocab_size, (1, length))
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)


def import_everything() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tiny = LLAMA_1B | {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny)).eval()
    generate(stillrun.accelerate(model, precision="int4", keep_eager=False), 4)


def at_int4(name: str | Path) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return stillrun.accelerate(model, precision="int4", keep_eager=False)


def write_checkpoint(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(**LLAMA_1B)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def first_tokens(folder: Path) -> tuple[float, int]:
    """The seconds from `from_pretrained` to the second token, and the most that memory grew."""
    import_everything()
    forget_peak()
    before, start = memory("VmRSS"), perf_counter()
    generate(at_int4(folder), 32)
    return perf_counter() - start, memory("VmHWM") - before


def report_large_model() -> None:
    with TemporaryDirectory() as name:
        in_fresh_process(write_checkpoint, folder := Path(name))
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        seconds, peak = in_fresh_process(first_tokens, folder)
    print(
        f"Llama-3.2-1B's shape, {size / MB:.0f} MB in bfloat16, at int4: two tokens after {seconds:.1f} s, "
        f"with a peak of {peak / size:.2f} times the checkpoint"
    )


def memory_held() -> tuple[int, int]:
    """The growth of resident memory over twenty requests, and the packed weights' bytes."""
    import_everything()
    before, model = memory("VmRSS"), at_int4(SMOLLM)
    for length in range(5, 300, 15):
        generate(model, length)
    return memory("VmRSS") - before, max(graph.model.stats().weight_bytes for graph in stillrun.status(model).graphs)


def report_memory_held() -> None:
    held, weights = in_fresh_process(memory_held)
    print(f"{SMOLLM} at int4, after 20 requests: {weights / MB:.0f} MB of weights and {(held - weights) / MB:.0f} more")
