"""Turns texts to embed or to rank into a model's arguments, as sentence-transformers does."""

from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from stillrun._serve.bundle import Manifest

# For each argument of the model, a number for each token of one text.
TokenFields = list[list[int]]

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

# A text that is cut so many tokens after the last one that counts still starts with the same tokens.
MARGIN = 16


class Texts:
    def __init__(self, manifest: Manifest, tokenizer: str) -> None:
        self.manifest = manifest
        self.whole, self.truncating = Tokenizer.from_str(tokenizer), Tokenizer.from_str(tokenizer)
        self.whole.no_truncation()
        self.truncating.enable_truncation(manifest.max_length, direction="left" if manifest.truncates_left else "right")
        for one in (self.whole, self.truncating):
            one.no_padding()

    def encode(self, texts: Sequence[str], query: str | None = None) -> list[TokenFields]:
        prompt = self.manifest.prompt
        inputs = [prompt + text for text in texts] if query is None else self.pairs(prompt + query, texts)
        encodings = self.truncating.encode_batch_fast(inputs)
        return [[getattr(encoding, FIELDS[name]) for name in self.manifest.padding] for encoding in encodings]

    def pairs(self, query: str, texts: Sequence[str]) -> list[tuple[str, str]]:
        """Cut beforehand, since the tokenizer would join each part that it cuts off one with each of the other's.

        Where both are too long, the longer keeps an odd token, so it stays the longer.
        """
        own, *others = self.whole.encode_batch([query, *texts], add_special_tokens=False)
        most = self.manifest.max_length + MARGIN
        queries = self.cut(query, own, most), self.cut(query, own, most + MARGIN)
        return [
            (queries[len(own) > len(other)], self.cut(text, other, most + MARGIN * (len(own) <= len(other))))
            for text, other in zip(texts, others, strict=True)
        ]

    def cut(self, text: str, encoding: Any, tokens: int) -> str:
        if len(encoding) <= tokens:
            return text
        if self.manifest.truncates_left:
            return text[encoding.token_to_chars(len(encoding) - tokens)[0] :]
        return text[: encoding.token_to_chars(tokens - 1)[1]]

    def padded(self, rows: Sequence[TokenFields], unit: int) -> list[Tensor]:
        """To a multiple of `unit`, so that plans are few. The padding takes no time."""
        length = min(-(-max(len(row[0]) for row in rows) // unit) * unit, self.manifest.max_length)

        def pad(values: list[int], fill: int) -> list[int]:
            padding = [fill] * (length - len(values))
            return padding + values if self.manifest.pads_left else values + padding

        fills = self.manifest.padding.values()
        return [torch.tensor([pad(row[i], fill) for row in rows]) for i, fill in enumerate(fills)]
