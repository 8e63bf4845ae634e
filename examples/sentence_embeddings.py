"""Embeds each line of a text file with all-MiniLM-L6-v2, and saves a NumPy array with a row for each line."""

import argparse
import os
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import stillrun

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # what the model was trained on
BATCH = 32


def embed(lines: list[str]) -> Tensor:
    """The mean of each line's token vectors, scaled to length 1."""
    tokenize = partial(
        AutoTokenizer.from_pretrained(NAME), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
    )
    encoder = AutoModel.from_pretrained(NAME)
    fast = stillrun.compile(encoder, tokenize(["An example."]))

    embeddings = torch.empty(len(lines), encoder.config.hidden_size)
    by_length = sorted(range(len(lines)), key=lambda row: len(lines[row]))  # so that batches need little padding
    for start in range(0, len(lines), BATCH):
        rows = by_length[start : start + BATCH]
        batch = tokenize([lines[row] for row in rows])
        vectors = fast(**batch).last_hidden_state
        embeddings[rows] = F.normalize((vectors * batch["attention_mask"].unsqueeze(-1)).sum(1))
    return embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("output", type=Path, help="the .npy file to write")
    options = parser.parse_args()
    if options.output.is_dir() or not os.access(options.output.parent, os.W_OK | os.X_OK):
        parser.error(f"cannot write {options.output}: name a file in a folder that exists and can be written")
    try:
        with options.text.open(encoding="utf-8-sig") as file:
            lines = [line.rstrip("\n") for line in file]
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    np.save(options.output, embed(lines).numpy())
    print(f"Embedded {len(lines)} lines.")


if __name__ == "__main__":
    main()
