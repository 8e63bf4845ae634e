"""The commands' arguments, and their help."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import stillrun
from stillrun._bench.forms import PEERS, QUICK_PEERS
from stillrun._generate import CACHE_BYTES, MAX_BATCH
from stillrun._model.options import Precision

PRECISIONS = get_args(Precision)

TEXT_COMMANDS = ("serve", "chat", "pack")

INPUTS = """\
forms of --input, one for each argument of the model:
  float32:1x64        random values; also 1,64 or "[1, 64]", torch.float32 or float
  int64:1x16:0..999   with the least and the greatest value (for integers, 0..1 by default)
  3, 0.5, true, none  a plain value
  batch.npy           real data: .npy, or torch.save of a tensor, tuple, list or dict
  batch.npz           keywords by their names: .npz or safetensors
  mask=bool:1x16      any of these as a keyword argument
With no --input, a .pt2 file runs on the example inputs that it holds.

A model file is code, so load only what you trust.
Exit status: 0, 1 if stillrun's answer is wrong, 2 for bad usage or a bad file."""


def positive(kind: type[int] | type[float], most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not 0 < value <= most:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most {most}, but is {text}")
        return value

    return number


def port(text: str) -> int:
    if not 0 <= int(text) < 1 << 16:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, but is {text}")
    return int(text)


def add_text_commands(commands: Any) -> None:
    def command(name: str, purpose: str, example: str) -> Any:
        parser = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=f"example: stillrun {name} {example}",
        )
        add = parser.add_argument
        add(
            "model", metavar="MODEL", help="a name on Hugging Face, a folder of a model, or a file from `stillrun pack`"
        )
        add("--precision", choices=PRECISIONS, metavar="NAME", help="round the weights: any of %(choices)s")
        add("--threads", type=positive(int, 1024), metavar="N", help="for the model (default: one for each core)")
        parser.set_defaults(max_batch=MAX_BATCH, cache_mb=CACHE_BYTES >> 20)
        if name != "pack":
            add(
                "--cache-mb",
                type=positive(int, 1 << 30),
                metavar="N",
                default=CACHE_BYTES >> 20,
                help="for keys and values (default: %(default)s)",
            )
        return parser

    parser = command("serve", "serve a chat model, an embedder or a reranker to OpenAI's clients", "minilm.stillrun")
    add, keys = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    add("--port", type=port, default=8000, help="0 takes any that is free (default: %(default)s)")
    keys("--api-key", metavar="KEY", help="that clients must give (default: the variable STILLRUN_API_KEY)")
    keys("--no-api-key", action="store_true", help="let in anyone who can reach the host")
    add(
        "--max-batch",
        type=positive(int, 256),
        default=MAX_BATCH,
        metavar="N",
        help="the requests that generate at once (default: %(default)s)",
    )
    add(
        "--max-requests",
        type=positive(int, 4096),
        default=256,
        metavar="N",
        help="that run or wait (default: %(default)s)",
    )

    add = command("chat", "talk with a model in the terminal", "HuggingFaceTB/SmolLM2-135M-Instruct").add_argument
    add("--system", metavar="TEXT", help="the system's message")
    add("--temperature", type=float, metavar="T", help="0 is greedy search (default: the model's own)")
    add("--max-tokens", type=positive(int, 1 << 30), metavar="N", help="of each answer")

    example = "sentence-transformers/all-MiniLM-L6-v2 -o minilm.stillrun"
    add = command("pack", "write one file with all that serving a model needs", example).add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stillrun",
        description="Serves a model, or tells whether stillrun runs it right, how fast, and where the time goes.",
        epilog="example: stillrun bench model.pt --input float32:1x64",
    )
    parser.add_argument("--version", action="version", version=f"stillrun {stillrun.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    add_text_commands(commands)

    def command(name: str, purpose: str, example: str) -> Callable[..., object]:
        add = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=f"example:\n  stillrun {name} {example}\n\n{INPUTS}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        ).add_argument
        add("model", type=Path, metavar="MODEL", help="a TorchScript archive, a .pt2 file or a saved stillrun model")
        add("--input", action="append", default=[], metavar="SPEC", help="an argument of the model; see below")
        add("--seed", type=int, default=0, metavar="N", help="of the random inputs (default: %(default)s)")
        add("--threads", type=positive(int, 1024), default=1, metavar="N", help="for each call (default: %(default)s)")
        add("--precision", choices=PRECISIONS, metavar="NAME", help="round the weights: any of %(choices)s")
        add("--calibration", action="append", metavar="SPEC", help="one whole set of real inputs; give it for each set")
        add("--keep-float", action="append", metavar="PATTERN", help="of the names of modules that are not rounded")
        add("--json", action="store_true", help="print JSON, and nothing else, on stdout")
        return add

    command("check", "compare the answer with the unoptimised model's", "model.pt --input float32:1x64")

    add = command(
        "bench",
        "time the model beside the unoptimised one and other runtimes",
        "model.pt2 --input int64:1x16:0..999 --peers onnxruntime --plot times.png",
    )
    add(
        "--peers",
        nargs="*",
        default=QUICK_PEERS,
        choices=[*PEERS, "all"],
        metavar="NAME",
        help=f"any of %(choices)s (default: {' '.join(QUICK_PEERS)}; the others compile for up to minutes)",
    )
    add("--seconds", type=positive(float, 3600), default=5.0, metavar="S", help="of timing in all (default: 5)")
    add("--plot", type=Path, metavar="FILE", help="draw the times, as .png, .svg or .pdf")

    add = command(
        "explain",
        "print the plan: kernels, fused operators, fallbacks and memory",
        "model.pt --input float32:1x3x224x224 --plot arena.png",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the arena, as .png, .svg or .pdf")

    command("profile", "print the time and the share of each step", "model.pt --input batch.npy --json")
    parser.set_defaults(plot=None)
    return parser
