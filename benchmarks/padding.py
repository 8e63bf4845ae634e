"""Times embedding and reranking of texts of mixed lengths beside CTranslate2, and beside texts of one length."""

import argparse
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from tabulate import tabulate
from torch import Tensor

import stillrun
from benchmarks import artifacts, machine
from stillrun._bench.answers import Failure
from stillrun._bench.rounds import take_turns

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L12-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
BATCH, BATCHES = 32, 3
QUERY = "How are names looked up?"


def paragraphs() -> list[list[str]]:
    """Of Python's manual, in their own order."""
    found = [" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n") if part.strip()]
    return [found[start : start + BATCH] for start in range(0, BATCH * BATCHES, BATCH)]


def of_one_length(model: Any, texts: list[str]) -> list[str]:
    """As many texts, with as many tokens between them."""
    tokens = int(model.preprocess(texts)["attention_mask"].sum())
    return [" ".join(["the"] * (round(tokens / len(texts)) - 2))] * len(texts)


def peer_of(name: str, precision: str) -> Any:
    folder = str(artifacts.ctranslate2_folder(name))
    return import_module("ctranslate2").Encoder(folder, compute_type=precision, intra_threads=torch.get_num_threads())


def peers_embeddings(peer: Any, model: Any, texts: list[str]) -> Tensor:
    rows = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length).input_ids
    states = torch.from_numpy(np.asarray(peer.forward_batch(rows).last_hidden_state))
    return torch.stack([x[: len(row)].mean(0) for x, row in zip(states, rows, strict=True)])


def seconds_of(runners: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    def turn(name: str) -> list[float]:
        start = perf_counter()
        runners[name]()
        return [perf_counter() - start]

    found = {}
    for name, times in take_turns(runners, range(rounds), turn).items():
        if isinstance(times, Failure):
            raise SystemExit(f"{name} failed: {times.reason}")
        found[name] = statistics.median(times)
    return found


def embedding(precision: Any, rounds: int) -> list[object]:
    model, peer, mixed = SentenceTransformer(EMBEDDER), peer_of(EMBEDDER, precision), paragraphs()
    even = [of_one_length(model, texts) for texts in mixed]

    def encode(batches: list[list[str]]) -> Tensor:
        return torch.cat([model.encode(texts, convert_to_tensor=True) for texts in batches])

    exact = encode(mixed)
    stillrun.accelerate(model, precision=precision, strict=True)
    runners = {
        "ours": lambda: encode(mixed),
        "even": lambda: encode(even),
        "peer": lambda: torch.cat([peers_embeddings(peer, model, texts) for texts in mixed]),
    }
    cosines = [float(torch.cosine_similarity(runners[name](), exact).min()) for name in ("ours", "peer")]
    if cosines[0] < 0.99 or cosines[1] < 0.9:
        raise SystemExit(f"the least cosines to eager are {cosines}")
    encode(even)
    own, plain, other = seconds_of(runners, rounds).values()
    return [precision, own, own / plain, other, other / own, *cosines]


def reranking(precision: Any, rounds: int) -> list[object]:
    """CTranslate2 has no head for scores, so it gives the pooled state and PyTorch does the rest."""
    model, peer, eager = CrossEncoder(RERANKER), peer_of(RERANKER, precision), CrossEncoder(RERANKER)
    batches = [[(QUERY, text) for text in texts] for texts in paragraphs()]

    def predict(one: Any) -> Tensor:
        return torch.cat([one.predict(pairs, convert_to_tensor=True) for pairs in batches])

    def peers_scores(pairs: list[tuple[str, str]]) -> Any:
        rows = eager.tokenizer(*map(list, zip(*pairs, strict=True)), truncation=True)
        pooled = peer.forward_batch(rows.input_ids, token_type_ids=rows.token_type_ids).pooler_output
        return eager.model.classifier(torch.from_numpy(np.asarray(pooled))).flatten()

    stillrun.accelerate(model, precision=precision, strict=True)
    runners: dict[str, Callable[[], Tensor]] = {
        "ours": lambda: predict(model),
        "peer": lambda: torch.cat([*map(peers_scores, batches)]),
    }
    exact = predict(eager)
    agreements = [float(torch.corrcoef(torch.stack([run(), exact]))[0, 1]) for run in runners.values()]
    if min(agreements) < 0.99:
        raise SystemExit(f"the correlations with eager's scores are {agreements}")
    own, other = seconds_of(runners, rounds).values()
    return [precision, own, other, other / own, *agreements]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.padding", description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"], choices=["float32", "int8"])
    parser.add_argument("--threads", type=int, default=1, help="for every runner (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=7, help="to take the median of (default: %(default)s)")
    options = parser.parse_args(argv)
    torch.set_num_threads(options.threads)
    print(f"{machine.cpu_name()}, {options.threads} thread(s), {BATCHES} calls of {BATCH} paragraphs\n\n{EMBEDDER}\n")
    headings = ["", "seconds", "over one length", "CTranslate2", "vs CTranslate2", "least cosine", "CTranslate2's"]
    print(tabulate([embedding(name, options.rounds) for name in options.precisions], headings, floatfmt=".4g"))
    headings = ["", "seconds", "CTranslate2", "vs CTranslate2", "correlation", "CTranslate2's"]
    print(f"\n{RERANKER}\n")
    print(tabulate([reranking(name, options.rounds) for name in options.precisions], headings, floatfmt=".4g"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    main()
