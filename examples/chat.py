"""Chats with a small language model. Type a line and press Enter; an empty line or Ctrl-D ends it.

python examples/chat.py --precision int4 --cache-dir ~/.cache/chat
"""

import argparse
import sys
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import stillrun


class TimedStreamer(TextStreamer):  # type: ignore[misc]
    """Prints the answer as it comes, and notes when each token came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(perf_counter())
        super().put(value)


def ask() -> str:
    print("> ", end="", flush=True)
    return sys.stdin.readline().strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--precision", default="int8", choices=["float32", "bfloat16", "int8", "int4"])
    parser.add_argument("--cache-dir", help="keeps what is captured, so that the next start is quick")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    stillrun.accelerate(model, precision=options.precision, keep_eager=False, cache_dir=options.cache_dir)
    print("Capturing the model...", file=sys.stderr)
    model.generate(**tokenizer("Hello there", return_tensors="pt"), min_new_tokens=2, max_new_tokens=2)

    messages: list[dict[str, str]] = []
    cache, seen = DynamicCache(config=model.config), torch.empty(0)
    while question := ask():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = prompt["input_ids"][0]
        if len(tokens) + options.max_new_tokens > model.config.max_position_embeddings:
            sys.exit("The conversation is longer than the model can read.")
        # The text of an answer may come back as other tokens, so the cache keeps only those that agree.
        shared = min(len(seen), len(tokens) - 1)
        cache.crop(int((seen[:shared] == tokens[:shared]).cumprod(0).sum()) - cache.get_seq_length())

        streamer = TimedStreamer(tokenizer)
        (written,) = model.generate(**prompt, cache=cache, max_new_tokens=options.max_new_tokens, streamer=streamer)
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(written[len(tokens) :], skip_special_tokens=True)}
        )
        seen = written[: cache.get_seq_length()]
        if len(times := streamer.times) > 1:
            print(f"[{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second]\n")


if __name__ == "__main__":
    main()
