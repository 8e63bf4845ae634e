"""The commands `pack`, `chat` and `serve`."""

import gc
import os
import sys
from argparse import Namespace
from pathlib import Path
from time import perf_counter

from stillrun._cli.streams import stdout_to_stderr
from stillrun._generate import Generator
from stillrun._serve import server
from stillrun._serve.bundle import Bundle
from stillrun._serve.completion import Completion
from stillrun._serve.prompts import Prompts

Message = dict[str, str]


def open_bundle(options: Namespace) -> Bundle:
    path, limits = Path(options.model).expanduser(), (options.max_batch, options.cache_mb << 20)
    if path.is_file() or (not path.is_dir() and (path.suffix == ".stillrun" or options.model[:1] in "./~")):
        bundle = Bundle.load(path, *limits)
        if options.precision not in (None, packed := bundle.manifest.precision):
            raise ValueError(
                f"stillrun: '{path}' was packed at {packed}. For {options.precision}, pack the model again"
            )
        return bundle
    from stillrun._serve.packing import bundle_of  # here, since it imports transformers

    print(f"Preparing {options.model}...", file=sys.stderr, flush=True)
    with stdout_to_stderr():
        bundle = bundle_of(str(path) if path.is_dir() else options.model, options.precision or "float32", *limits)
    gc.collect()  # for the checkpoint
    bundle.trim()
    return bundle


def pack(options: Namespace) -> None:
    output = options.output.expanduser()
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise ValueError(f"stillrun: --output must name a file in a folder that exists, but is '{output}'")
    open_bundle(options).save(output)
    print(f"Wrote {output}, {output.stat().st_size / 1e6:.0f} MB", file=sys.stderr)


def serve(options: Namespace) -> None:
    key = options.api_key
    if key is None and not options.no_api_key:
        key = os.environ.get("STILLRUN_API_KEY")
    if key is not None and not (key := key.strip()):
        raise ValueError("stillrun: the API key is empty")
    with server.bind(options.host, options.port, may_be_public=bool(key or options.no_api_key)) as listener:
        server.run(open_bundle(options), listener, key, options.max_requests)


def chat(options: Namespace) -> None:
    bundle = open_bundle(options)
    generator = bundle.model
    if not isinstance(generator, Generator) or not bundle.manifest.template:
        raise ValueError(f"stillrun: {bundle.manifest.name} is no chat model")
    prompts = Prompts(bundle.manifest, bundle.tokenizer, generator.context)
    messages = [{"role": "system", "content": options.system}] if options.system else []
    print("Type a line and press Enter. Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    while line := ask():
        if not line.strip():
            continue
        question, pieces = {"role": "user", "content": line.strip()}, []
        try:
            messages, prompt = fitting(prompts, messages, question)
            most = options.max_tokens and max(min(options.max_tokens, generator.context - len(prompt)), 1)
            stream = generator.generate(prompt, max_new_tokens=most, temperature=options.temperature)
        except ValueError as error:
            print(error, file=sys.stderr)
            continue
        completion = Completion(stream, prompts.tokenizer)
        try:
            for piece in completion:
                pieces.append(piece)
                print(printable(piece), end="", flush=True)
        except KeyboardInterrupt:
            stream.cancel()
        print(flush=True)
        messages += [question, {"role": "assistant", "content": "".join(pieces)}]
        if completion.first_token_at and completion.tokens > 1:
            rate = (completion.tokens - 1) / (perf_counter() - completion.first_token_at)
            print(f"[{completion.tokens} tokens, {rate:.0f} a second]", file=sys.stderr)


def fitting(prompts: Prompts, messages: list[Message], question: Message) -> tuple[list[Message], list[int]]:
    """Forgets the earliest turns until a quarter of the context is left for the answer. Also gives the prompt."""
    first = len(messages) % 2  # after the system's message
    if len(prompts.of_messages([*messages[:first], question])) >= prompts.context:
        raise ValueError(f"stillrun: the line is too long, since the context is {prompts.context} tokens")
    while 4 * len(prompt := prompts.of_messages([*messages, question])) > 3 * prompts.context and messages[first:]:
        print("[The earliest turn is forgotten.]", file=sys.stderr)
        messages = messages[:first] + messages[first + 2 :]
    return messages, prompt


def ask() -> str:
    print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().decode(errors="replace")


def printable(text: str) -> str:
    """A model's text must not drive the terminal."""
    return "".join(x for x in text if x in "\n\t" or not (x < " " or "\x7f" <= x < "\xa0"))
