"""Times `stillrun serve` beside llama.cpp's server, for one client and for eight."""

import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
import transformers
from tabulate import tabulate

from benchmarks.generation.llama import gguf_file
from benchmarks.generation.llama_server import llama_serving
from benchmarks.precision.language import LANGUAGE_MODEL
from benchmarks.servers import Server, pack, serving
from stillrun._bench.answers import Failure
from stillrun._bench.rounds import take_turns

PROMPT, NEW, CLIENTS = 64, 128, (1, 8)

# Prints the seconds from the end of the imports to the first answer.
FIRST_ANSWER = """
import json, os, sys, threading, time, urllib.request
from stillrun._cli import main, serving
listen = serving.server.run
def run(bundle, listener, *rest):
    def ask():
        url = "http://127.0.0.1:%d/v1/completions" % listener.getsockname()[1]
        urllib.request.urlopen(url, json.dumps({"prompt": "Hello there", "max_tokens": 1}).encode()).read()
        print(time.perf_counter() - start, flush=True)
        os._exit(0)
    listener.listen()
    threading.Thread(target=ask).start()
    listen(bundle, listener, *rest)
serving.server.run, start = run, time.perf_counter()
main.main(["serve", sys.argv[1], "--port=0", "--threads=1"])
"""


def complete(server: Server, prompt: list[int], count: int) -> tuple[str, int, float]:
    """Gives the text, its tokens, and the seconds until its first piece."""
    start, pieces, first, tokens = perf_counter(), [], 0.0, 0
    for chunk in server.client.completions.create(
        model="any", prompt=prompt, max_tokens=count, temperature=0, stream=True, stream_options={"include_usage": True}
    ):
        first = first or perf_counter() - start
        pieces += [choice.text for choice in chunk.choices]
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return "".join(pieces), tokens, first


def check(servers: dict[str, Server], model: Any, tokenizer: Any, prompts: list[list[int]]) -> None:
    """Rounding may change a token, and then all after it. So most texts must start as eager's do."""
    written = model.generate(torch.tensor(prompts), max_new_tokens=2, do_sample=False)[:, PROMPT:]
    expected = tokenizer.batch_decode(written, skip_special_tokens=True)
    for name, server in servers.items():
        pairs = [(complete(server, prompt, 2)[0], text) for prompt, text in zip(prompts, expected, strict=True)]
        if sum(got == text for got, text in pairs) <= len(pairs) / 2:
            raise SystemExit(f"{name} does not give eager's answers")


def contest(servers: dict[str, Server], prompts: list[list[int]], clients: int, rounds: int) -> dict[str, list[float]]:
    """The medians of the new tokens a second, and of the milliseconds to the first. No prompt is sent twice."""
    unsent = {name: iter(prompts) for name in servers}

    def turn(name: str) -> list[float]:
        own, start = [next(unsent[name]) for _ in range(clients)], perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            _, tokens, waits = zip(*pool.map(lambda prompt: complete(servers[name], prompt, NEW), own), strict=True)
        return [sum(tokens) / (perf_counter() - start), 1000 * statistics.median(waits)]

    found = {}
    for name, figures in take_turns(servers, range(rounds), turn).items():
        if isinstance(figures, Failure):
            raise SystemExit(f"{name} failed: {figures.reason}")
        found[name] = [statistics.median(figures[0::2]), statistics.median(figures[1::2])]
    return found


def report_servers(rounds: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    tokenizer, threads = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL), str(torch.get_num_threads())
    tokens = tokenizer(" ".join(" ".join(topics[name].split()) for name in sorted(topics))).input_ids
    prompts = [tokens[start : start + PROMPT] for start in range(0, len(tokens) - PROMPT, 4 * PROMPT)]
    with ExitStack() as stack:
        packed = pack(LANGUAGE_MODEL, Path(stack.enter_context(TemporaryDirectory()), "model"), "--precision=int8")
        servers = {"stillrun int8": stack.enter_context(serving(packed, "--threads", threads))}
        for flash in ("off", "on"):
            options = ["--threads", threads, "--parallel", "8", "--ctx-size", "2048", "--flash-attn", flash]
            peer = llama_serving(gguf_file(model, "Q8_0", tokenizer), *options, "--cache-ram", "0")
            servers[f"llama.cpp Q8_0, flash {flash}"] = stack.enter_context(peer)
        check(servers, model, tokenizer, prompts[:12])
        speeds = []
        for clients in CLIENTS:
            rows = contest(servers, prompts[12 + rounds * (clients > 1) :], clients, rounds)
            own, *peers = (speed for speed, _ in rows.values())
            print(f"\n{LANGUAGE_MODEL}, {clients} client(s), {PROMPT} tokens in and up to {NEW} out\n")
            headings = ["", "new tokens a second", "ms to the first"]
            print(tabulate([[name, *row] for name, row in rows.items()], headings, floatfmt=".0f"))
            print(f"\n{own / max(peers):.2f}x llama.cpp", flush=True)
            speeds.append(own)
        seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_ANSWER, packed]).split()[-1])
    print(f"\nEight clients get {speeds[1] / speeds[0]:.2f}x the tokens of one.")
    print(f"From a packed file, the first answer comes {seconds:.2f} s after the imports.")
