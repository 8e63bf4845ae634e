"""`/v1/chat/completions` and `/v1/completions`."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from stillrun._generate import Generator
from stillrun._serve.completion import Completion
from stillrun._serve.metrics import Metrics
from stillrun._serve.prompts import Prompts
from stillrun._serve.protocol import ChatRequest, CompletionRequest, Generation, RequestError
from stillrun._support.messages import cause_of


class GenerationRoutes:
    def __init__(self, name: str, generator: Generator, prompts: Prompts, metrics: Metrics, most: int) -> None:
        """`most` requests may wait for their tokens at once, each on a thread."""
        self.name, self.generator, self.prompts, self.metrics = name, generator, prompts, metrics
        self.waiters = ThreadPoolExecutor(most)
        metrics.watch("running_requests", "In the batch.", lambda: generator.stats().running)
        metrics.watch("waiting_requests", "For a place in the batch.", lambda: generator.stats().waiting)
        metrics.watch("cache_bytes", "Of keys and values.", lambda: generator.stats().cache_bytes)

    async def chat(self, request: Request) -> Response:
        body = ChatRequest.parse(request.state.body)
        encode = partial(self.prompts.of_messages, [message.for_template() for message in body.messages])
        return await self.answer(request, body, encode, body.max_completion_tokens or body.max_tokens)

    async def complete(self, request: Request) -> Response:
        body = CompletionRequest.parse(request.state.body)
        prompt = body.prompt
        encode = partial(self.prompts.of_text, prompt) if isinstance(prompt, str) else prompt.copy
        return await self.answer(request, body, encode, body.max_tokens)

    async def answer(
        self, request: Request, body: Generation, encode: Callable[[], list[int]], most: int | None
    ) -> Response:
        start, is_chat, context = time.perf_counter(), isinstance(body, ChatRequest), self.generator.context
        try:
            prompt = await asyncio.to_thread(encode)
            if len(prompt) + (most or 1) > context:
                cause = (
                    f"the prompt has {len(prompt)} tokens and asks for {most or 1} more, but the context is {context}"
                )
                raise RequestError(400, cause, "messages" if is_chat else "prompt", "context_length_exceeded")
            stream = self.generator.generate(prompt, max_new_tokens=most, **body.sampling())
        except ValueError as error:
            raise RequestError(400, str(error).removeprefix("stillrun: ")) from error
        completion = Completion(stream, self.prompts.tokenizer, list(filter(None, body.stop)), goes_on=not is_chat)
        request.state.cleanup.callback(self.conclude, completion, len(prompt), start)
        reply = Reply(self.name, is_chat, completion, len(prompt))
        if body.stream:
            events = self.events(reply, body.stream_options.include_usage)
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        text = await asyncio.get_running_loop().run_in_executor(self.waiters, "".join, completion)
        return JSONResponse(reply.whole(text))

    async def events(self, reply: "Reply", with_usage: bool) -> AsyncIterator[str]:
        def event(content: Any) -> str:
            return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"

        loop, pieces = asyncio.get_running_loop(), iter(reply.completion)
        try:
            if reply.is_chat:
                yield event(reply.chunk({"role": "assistant", "content": ""}))
            while piece := await loop.run_in_executor(self.waiters, next, pieces, ""):
                yield event(reply.chunk({"content": piece}))
        except Exception as error:  # The status has gone out.
            yield event(RequestError(500, cause_of(error)).body())
            return
        yield event(reply.chunk({}, reply.completion.finish_reason))
        if with_usage:
            yield event(reply.chunk({}) | {"choices": [], "usage": reply.usage()})
        yield "data: [DONE]\n\n"

    def conclude(self, completion: Completion, prompt_tokens: int, start: float) -> None:
        """However the request has ended."""
        completion.stream.cancel()
        self.metrics.tokens.labels("prompt").inc(prompt_tokens)
        self.metrics.tokens.labels("completion").inc(completion.tokens)
        if completion.first_token_at:
            self.metrics.first_token.observe(completion.first_token_at - start)


class Reply:
    """The objects in which one completion goes out."""

    def __init__(self, name: str, is_chat: bool, completion: Completion, prompt_tokens: int) -> None:
        self.is_chat, self.completion, self.prompt_tokens = is_chat, completion, prompt_tokens
        self.head = {
            "id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": name,
        }

    def around(self, kind: str, choice: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        choices = [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}]
        return {**self.head, "object": kind if self.is_chat else "text_completion", "choices": choices}

    def chunk(self, delta: dict[str, str], finish_reason: str | None = None) -> dict[str, Any]:
        choice: dict[str, Any] = {"delta": delta} if self.is_chat else {"text": delta.get("content", "")}
        return self.around("chat.completion.chunk", choice, finish_reason)

    def whole(self, text: str) -> dict[str, Any]:
        choice: dict[str, Any] = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        return self.around("chat.completion", choice, self.completion.finish_reason) | {"usage": self.usage()}

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion.tokens,
            "total_tokens": self.prompt_tokens + self.completion.tokens,
            "prompt_tokens_details": {"cached_tokens": self.completion.stream.cached_tokens},
        }
