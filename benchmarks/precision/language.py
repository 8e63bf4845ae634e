"""What rounding does to a language model's perplexity, and to sentence embeddings."""

import copy
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stillrun
from benchmarks.precision.subjects import MINILM, text_subject
from benchmarks.pretrained import LibraryModel

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, TOKENS = 16, 256
PRECISIONS: tuple[Any, ...] = ("bfloat16", "int8", "int4")


def plainly_rounded(model: nn.Module) -> nn.Module:
    """To 4 bits in groups of 32 with one scale each, as Q4_0 has it. The output layer keeps 8."""
    model = copy.deepcopy(model)
    *layers, head = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    for layer, top in [(layer, 8) for layer in layers] + [(head, 128)]:
        groups = layer.weight.detach().unflatten(1, (-1, 32))
        scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -top
        groups.copy_((groups / scales).nan_to_num().round().clamp(-top, top - 1) * scales)
    return model


def perplexities() -> dict[str, float]:
    """Over float32's, on the starts of the longest topics of Python's reference manual."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    texts = [" ".join(text.split()) for text in sorted(topics.values(), key=len)[-PASSAGES:]]
    passages = tokenizer(texts, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids.split(1)
    library = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    model = LibraryModel(library, use_cache=False).eval()

    def perplexity(runner: Callable[..., Any]) -> float:
        return float(torch.stack([F.cross_entropy(runner(x)[0][0, :-1], x[0, 1:]) for x in passages]).mean().exp())

    program = torch.export.export(model, (passages[0],))
    found = {name: perplexity(stillrun.compile(program, precision=name)) for name in PRECISIONS}
    found["plain 4-bit rounding"] = perplexity(plainly_rounded(model))
    exact = perplexity(model)
    return {name: value / exact for name, value in found.items()}


def cosines() -> dict[str, float]:
    """The mean cosine of MiniLM's sentence embeddings to float32's."""
    subject = text_subject(MINILM, "AutoModel")

    def embeddings(runner: Callable[..., Any]) -> Tensor:
        return torch.cat([(runner(ids, mask)[0] * mask[..., None]).sum(1) for ids, mask in subject.unseen])

    program, exact = torch.export.export(subject.model, subject.unseen[0]), embeddings(subject.model)
    reduced = {name: embeddings(stillrun.compile(program, precision=name)) for name in PRECISIONS}
    return {name: float(F.cosine_similarity(found, exact).mean()) for name, found in reduced.items()}
