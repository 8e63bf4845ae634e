"""What the generator in C++ is told of a model. runtime/generate/spec.h has the text's form."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stillrun._accelerate.caches import CacheLayout

VERSION = 1

# For a model whose configuration states none.
USUAL_CONTEXT = 4096

DTYPES = {torch.float32: "Float", torch.bfloat16: "BFloat16", torch.float16: "Half", torch.float64: "Double"}

# The settings of `generate` that change its tokens and that a generator lacks, each with the value that does nothing.
LACKING = {
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
}


@dataclass(frozen=True)
class Spec:
    vocabulary: int
    context: int
    horizon: int
    layout: CacheLayout
    states: Sequence[Tensor]  # of one sequence
    defaults: str
    batches: bool = True
    chunks: Sequence[int] = ()

    def __str__(self) -> str:
        keys = zip(self.layout.forms, self.layout.counts, strict=True)
        lines = [
            f"version {VERSION} vocabulary {self.vocabulary} context {self.context} horizon {self.horizon}",
            f"batches {int(self.batches)} chunks {listed(self.chunks)}",
            self.defaults,
            *(f'keys "{DTYPES[x.dtype]}" {listed((count, x.heads, x.depth, x.window))}' for x, count in keys),
            *(f'state "{DTYPES[x.dtype]}" {listed(x.shape[1:])}' for x in self.states),
        ]
        return "\n".join(lines)


def listed(numbers: Iterable[int]) -> str:
    return f"({', '.join(map(str, numbers))})"


def context_of(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    stated = (
        getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions")
    )
    return next((count for count in stated if type(count) is int and count > 1), USUAL_CONTEXT)


def defaults_of(model: Any) -> str:
    """How its own `generate` samples, and where that stops."""
    config = model.generation_config

    def setting(name: str, otherwise: Any) -> Any:
        return otherwise if getattr(config, name, None) is None else getattr(config, name)

    if lacking := [name for name, idle in LACKING.items() if setting(name, idle) not in (idle, [])]:
        warnings.warn(f"stillrun: a generator does without the model's {', '.join(lacking)}", stacklevel=5)
    stop = setting("eos_token_id", [])
    sampling = [
        setting("temperature", 1) if config.do_sample else 0,
        setting("top_k", 50 if config.do_sample else 0),
        *(setting(name, idle) for name, idle in (("top_p", 1), ("min_p", 0), ("repetition_penalty", 1))),
    ]
    stop_tokens = [token for token in ([stop] if isinstance(stop, int) else stop) if token >= 0]
    return f"stop {listed(stop_tokens)} sampling {' '.join(map(str, sampling))}"
