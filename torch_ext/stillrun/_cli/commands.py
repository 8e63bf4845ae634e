"""What each command finds out, as the plain data that `--json` prints and that tables and plots are drawn from."""

from argparse import Namespace
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

import stillrun
from stillrun._bench.forms import PEERS
from stillrun._cli.inputs import parse_inputs
from stillrun._cli.streams import progress_bar
from stillrun._model.files import ModelFile
from stillrun._model.options import settings_of
from stillrun._support.call import Call, examples_of
from stillrun._weights.draft import Draft
from stillrun._weights.quantization import Quantization
from stillrun._weights.weight_set import WeightSet

Document = dict[str, Any]

STEP_FIELDS = ("kernel", "ops", "inputs", "output", "source", "reason", "precision", "skips_rows")
BLOCK_FIELDS = ("offset", "bytes", "first_step", "last_step")


class Opened(NamedTuple):
    """What a command works on: a model, the one that it is held against, and their arguments."""

    fast: stillrun.Model
    original: Any
    call: Call


def open_model(options: Namespace) -> Opened:
    file = ModelFile.of(options.model)
    exported = file.is_export()
    call = parse_inputs(options.input, options.seed)
    calibration = options.calibration and [
        parse_inputs([x], options.seed, "--calibration") for x in options.calibration
    ]
    settings = settings_of({"precision": options.precision})
    quantization = Quantization.of(settings, calibration, options.keep_float)
    original: Any
    if exported:
        original = file.read_export()
        fast = stillrun.compile(original)
    else:
        fast = stillrun.load(options.model)
        original = file.read_original(fast)
    examples = examples_of(original)
    if examples and not options.input:
        call = examples[0]

    needed = [x.name for x in fast._engine.schema().arguments if x.name != "self" and not x.has_default_value()]
    if needed and not (call.args or call.kwargs):
        raise ValueError(
            f"stillrun: the model takes ({', '.join(needed)}). Give an --input for each, such as --input float32:1x64, "
            "or --input int64:1x16:0..999 for token ids"
        )
    if quantization.precision != "float32":
        fast = WeightSet(settings, quantization).build_and_measure(Draft.of(fast), examples)
    return Opened(fast, original, call)


def check(options: Namespace) -> Document:
    fast, original, call = open_model(options)
    try:
        difference = stillrun.check(fast, original, [call])
    except AssertionError as mismatch:
        (difference,) = mismatch.args
    return {"ok": difference.is_tolerable, "message": str(difference)} | asdict(difference)


def bench(options: Namespace) -> Document:
    peers = list(PEERS if "all" in options.peers else dict.fromkeys(options.peers))
    fast, original, call = open_model(options)
    with progress_bar() as progress:
        results = stillrun.bench(original, call, fast=fast, peers=peers, seconds=options.seconds, progress=progress)
    return {
        "ok": results["stillrun"].status == "ok",
        "threads": torch.get_num_threads(),
        "runners": {name: asdict(result) for name, result in results.items()},
    }


def explain(options: Namespace) -> Document:
    fast, _, call = open_model(options)
    report = fast.explain(*call.args, **call.kwargs)
    return {
        "steps": [fields_of(step, *STEP_FIELDS) for step in report.steps],
        "blocks": [fields_of(block, *BLOCK_FIELDS) for block in report.blocks],
    } | fields_of(report, "arena_bytes", "live_bytes", "fallback_ops")


def profile(options: Namespace) -> Document:
    fast, _, call = open_model(options)
    steps = fast.profile(*call.args, **call.kwargs).steps
    return {
        "threads": torch.get_num_threads(),
        "microseconds": sum(step.microseconds for step in steps),
        "steps": [fields_of(step, *STEP_FIELDS, "microseconds", "share") for step in steps],
    }


def fields_of(value: object, *names: str) -> Document:
    return {name: getattr(value, name) for name in names}
