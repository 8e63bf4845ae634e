"""`/v1/embeddings` and `/rerank`."""

import asyncio
import base64
import struct
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from torch import Tensor

from stillrun._serve.encoder import Encoder
from stillrun._serve.metrics import Metrics
from stillrun._serve.protocol import EmbeddingRequest, RequestError, RerankRequest


class EncodingRoutes:
    def __init__(self, name: str, encoder: Encoder, metrics: Metrics) -> None:
        self.name, self.encoder, self.metrics = name, encoder, metrics
        metrics.watch("batches", "That the model has run.", lambda: encoder.batches)

    async def run(
        self, texts: Sequence[str], query: str | None = None, truncates: bool = True
    ) -> tuple[list[Tensor], int]:
        """Also gives the tokens that were read."""
        try:
            rows = await asyncio.to_thread(self.encoder.texts.encode, texts, query)
        except ValueError as error:
            raise RequestError(400, str(error)) from error
        most = self.encoder.texts.manifest.max_length
        if not truncates and any(len(row[0]) == most for row in rows):
            raise RequestError(400, f"a text reaches the model's {most} tokens, and 'truncate' is false", "truncate")
        if empty := [index for index, row in enumerate(rows) if not row[0]]:
            raise RequestError(400, f"text {empty[0]} has no tokens")
        results, tokens = await self.encoder.encode(rows), sum(len(row[0]) for row in rows)
        self.metrics.tokens.labels("prompt").inc(tokens)
        return results, tokens

    async def embed(self, request: Request) -> Response:
        body = EmbeddingRequest.parse(request.state.body)
        results, tokens = await self.run(body.input)
        if body.dimensions not in (None, size := len(results[0])):
            raise RequestError(400, f"'dimensions' can only be {size}", "dimensions", "unsupported_parameter")

        def spelled(values: list[float]) -> Any:
            is_plain = body.encoding_format == "float"
            return values if is_plain else base64.b64encode(struct.pack(f"<{size}f", *values)).decode()

        data = [{"object": "embedding", "index": i, "embedding": spelled(x.tolist())} for i, x in enumerate(results)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "data": data, "model": self.name, "usage": usage})

    async def rerank(self, request: Request) -> Response:
        body = RerankRequest.parse(request.state.body)
        logits, tokens = await self.run(body.texts, body.query, body.truncate)
        ranks = [
            {"index": index, "score": float(logits[index] if body.raw_scores else logits[index].sigmoid())}
            | ({"text": body.texts[index]} if body.return_text else {})
            for index in sorted(range(len(logits)), key=lambda index: -float(logits[index]))
        ]
        return JSONResponse(ranks, headers={"x-compute-tokens": str(tokens)})
