"""Runs a command, and shows what it found or why it could not."""

import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import torch

from stillrun._cli import commands
from stillrun._cli.options import TEXT_COMMANDS, make_parser
from stillrun._cli.streams import STDOUT, no_advice, stdout_to_stderr
from stillrun._support.messages import cause_of

MISMATCH, BAD_USAGE = 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    try:
        with no_advice():
            return run_with_text(options) if options.command in TEXT_COMMANDS else run(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)  # Python flushes it once more when it exits.
        return 128 + signal.SIGPIPE
    except Exception as error:
        is_ours = str(error).startswith("stillrun: ")
        print(" ".join(str(error).splitlines()) if is_ours else f"stillrun: {cause_of(error)}", file=sys.stderr)
        return BAD_USAGE


def run(options: Namespace) -> int:
    """The modules `commands`, `tables` and `plots` each have a function with the name of the command."""
    tables = None if options.json else optional("tables", "Tables need rich (--json does not)")
    plots = optional("plots", "Plots need matplotlib") if options.plot else None
    if plots:
        plots.require_writable(options.plot)

    torch.set_num_threads(options.threads)
    with stdout_to_stderr():
        document = getattr(commands, options.command)(options)

    if tables:
        getattr(tables, options.command)(document)
    else:
        # JSON has no infinity and no NaN.
        print(json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2))
    sys.stdout.flush()
    if plots:
        name = os.fsencode(options.model.name).decode(errors="replace")
        plots.save(getattr(plots, options.command), document, name, options.plot)
    return 0 if document.get("ok", True) else MISMATCH


def run_with_text(options: Namespace) -> int:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would compete with the model's.
    if options.threads:
        torch.set_num_threads(options.threads)
    try:
        getattr(import_module("stillrun._cli.serving"), options.command)(options)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"stillrun: {options.command} needs {error.name or error}. Install the extra stillrun[serve]"
        ) from error
    return 0


def optional(module: str, need: str) -> ModuleType:
    try:
        return import_module(f"stillrun._cli.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"stillrun: {need}. Install the extra stillrun[cli], or run: pip install rich matplotlib"
        ) from error
