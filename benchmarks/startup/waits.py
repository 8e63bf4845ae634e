"""How long requests wait under `accelerate`: a request's time, less that of the same request made again."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import stillrun
from benchmarks.pretrained import vowel
from benchmarks.startup.processes import in_fresh_process, seconds_of

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The object, the module to export with its arguments, and the requests.
Subject = tuple[Any, torch.nn.Module, dict[str, Any], list[Callable[[], Any]]]


def batches(count: int, most_rows: int, lengths: range) -> list[dict[str, torch.Tensor]]:
    """Of random tokens, padded on the left."""
    draw, made = random.Random(0), []
    for index in range(count):
        rows, length = draw.randint(1, most_rows) if index else 1, draw.choice(lengths)
        mask = torch.arange(length) >= torch.tensor([[0]] + [[draw.randrange(length)] for _ in range(rows - 1)])
        made.append({"input_ids": torch.randint(100, 20_000, (rows, length)), "attention_mask": mask.long()})
    return made


def decoder(name: str) -> Subject:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    calls = batches(10, 8, range(5, 301))
    generate = partial(model.generate, min_new_tokens=2, max_new_tokens=2, do_sample=False, pad_token_id=0)
    return model, model, calls[0] | {"use_cache": False}, [partial(generate, **call) for call in calls]


def encoder(name: str) -> Subject:
    model, calls = transformers.AutoModel.from_pretrained(name), batches(60, 5, range(4, 65))
    return model, model, calls[0], [partial(model, **call) for call in calls]


def transcriber(name: str) -> Subject:
    pipeline = transformers.pipeline("automatic-speech-recognition", name, dtype=torch.float32)
    example = {"input_features": torch.zeros(1, 80, 3000), "decoder_input_ids": torch.ones(1, 4, dtype=torch.long)}
    transcribe = partial(pipeline, vowel()[0].numpy(), generate_kwargs={"max_new_tokens": 8})
    return pipeline, pipeline.model, example | {"use_cache": False}, [transcribe]


SUBJECTS = {
    SMOLLM: decoder,
    "openai-community/gpt2": decoder,
    "sentence-transformers/all-MiniLM-L6-v2": encoder,
    "openai/whisper-tiny": transcriber,
}


def waits_of(name: str) -> tuple[float, list[float]]:
    """The seconds of one static export, and those that each request waits."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    obj, module, example, requests = SUBJECTS[name](name)
    seconds_of(requests[0])  # for the imports, and to read the mapped weights
    torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2, 2),))
    export = seconds_of(torch.export.export, module, (), example)
    waits = [seconds_of(partial(stillrun.accelerate, obj, strict=True))]
    waits += [max(seconds_of(request) - seconds_of(request), 0) for request in requests]
    return export, [waits[0] + waits[1], *waits[2:]]


def report_waits() -> None:
    for name in SUBJECTS:
        export, waits = in_fresh_process(waits_of, name)
        print(
            f"{name}: a static export takes {export:.2f} s. The first answer waits {waits[0]:.2f} s, or "
            f"{waits[0] / export:.2f} exports, and all {len(waits)} together {sum(waits) / export:.2f}",
            flush=True,
        )
