"""Embeds each line of a text file with all-MiniLM-L6-v2, and saves a NumPy array with a row for each line."""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import stillrun

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # what the model was trained on
BATCH = 32


class Embedder(nn.Module):
    """The mean of the tokens' vectors, scaled to length 1."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        vectors = self.encoder(input_ids=tokens, attention_mask=mask)[0]
        return F.normalize((vectors * mask.unsqueeze(-1)).sum(1))


def embed(lines: list[str]) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(NAME)

    def tokenize(texts: list[str]) -> tuple[Tensor, Tensor]:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    embedder = Embedder().eval()
    # The example has padding, so that the trace keeps the mask.
    fast = stillrun.compile(torch.jit.trace(embedder, tokenize(["An example.", "Another, longer example."])))

    embeddings = torch.empty(len(lines), embedder.encoder.config.hidden_size)
    by_length = sorted(range(len(lines)), key=lambda row: len(lines[row]))  # so that batches need little padding
    for start in range(0, len(lines), BATCH):
        rows = by_length[start : start + BATCH]
        embeddings[rows] = fast(*tokenize([lines[row] for row in rows]))
    return embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("output", type=Path, help="the .npy file to write")
    options = parser.parse_args()
    try:
        with options.text.open(encoding="utf-8-sig") as file:
            lines = [line.rstrip("\n") for line in file]
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    np.save(options.output, embed(lines).numpy())
    print(f"Embedded {len(lines)} lines.")


if __name__ == "__main__":
    main()
