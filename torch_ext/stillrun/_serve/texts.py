"""Turns texts to embed or to rank into a model's arguments, as sentence-transformers does."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stillrun._serve.bundle import Manifest
from stillrun._serve.prompts import plain_tokenizer

# For each argument of the model, a number for each token of one text.
TokenFields = list[list[int]]

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

# A text that is cut so many tokens after the last one that counts still starts with the same tokens.
MARGIN = 16

# No more of a text is tokenised than so many characters for each token that counts, unless those hold too few.
CHARACTERS_PER_TOKEN = 64


class Texts:
    def __init__(self, manifest: Manifest, tokenizer: str) -> None:
        self.manifest = manifest
        self.whole, self.truncating = plain_tokenizer(tokenizer), plain_tokenizer(tokenizer)
        self.truncating.enable_truncation(manifest.max_length, direction="left" if manifest.truncates_left else "right")
        self.most_characters = CHARACTERS_PER_TOKEN * manifest.max_length

    def encode(self, texts: Sequence[str], query: str | None = None) -> list[TokenFields]:
        """One at a time, since the tokenizer takes hundreds of bytes for each token, even one that it cuts off."""
        prompt = self.manifest.prompt
        inputs = (self.shortened(prompt + x) for x in texts) if query is None else self.pairs(prompt + query, texts)
        encodings = (self.truncating.encode_batch_fast([one])[0] for one in inputs)
        return [[getattr(encoding, FIELDS[name]) for name in self.manifest.padding] for encoding in encodings]

    def shortened(self, text: str) -> str:
        size = self.most_characters
        while size < len(text):
            part = text[-size:] if self.manifest.truncates_left else text[:size]
            if len(self.tokens_of(part)) > self.manifest.max_length + 2 * MARGIN:
                return part
            size *= 2
        return text

    def tokens_of(self, text: str) -> Any:
        return self.whole.encode_batch([text], add_special_tokens=False)[0]

    def pairs(self, query: str, texts: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Cut beforehand, since the tokenizer would join each part that it cuts off one with each of the other's.

        Where both are too long, the longer keeps an odd token, so it stays the longer.
        """
        most, own = self.manifest.max_length + MARGIN, self.tokens_of(query := self.shortened(query))
        queries = self.cut(query, own, most), self.cut(query, own, most + MARGIN)
        if len(queries[1]) > self.most_characters:
            raise ValueError(f"the part of the query that would be read has over {self.most_characters} characters")
        for text in map(self.shortened, texts):
            other = self.tokens_of(text)
            yield queries[len(own) > len(other)], self.cut(text, other, most + MARGIN * (len(own) <= len(other)))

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
