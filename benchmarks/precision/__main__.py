"""Times each precision beside the peers' quantised models, with its error on inputs that calibration has not seen."""

import argparse
import io
import json
import logging
import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import stillrun
from benchmarks import machine
from benchmarks.measure import Timing, time_interleaved
from benchmarks.precision import language
from benchmarks.precision.runners import RUNNERS
from benchmarks.precision.subjects import SUBJECTS, Subject
from stillrun._bench.answers import Failure, answers
from stillrun._bench.timing import Job
from stillrun._verify.compare import USUAL_ERRORS, relative_error

LANGUAGE = "language"

# Each of ours, and the runners of which the fastest is its mark.
CONTESTS = [
    ("int8-calibrated", ("onnxruntime-int8", "openvino-int8")),
    ("int8", ("onnxruntime-int8", "openvino-int8")),
    ("bfloat16", ("eager-bfloat16", "openvino-bfloat16")),
    ("bfloat16", ("float32",)),
]


@dataclass(frozen=True)
class Result:
    timing: Timing
    error: float
    memory_bytes: int | None
    file_bytes: int | None


def floats(job: Job) -> list[torch.Tensor]:
    return [x.float() for x in next(answers(job))["result"]]


def sizes(model: Any) -> tuple[int, int] | tuple[None, None]:
    if not isinstance(model, stillrun.Model):
        return None, None
    model.save(file := io.BytesIO())
    return model.stats().weight_bytes, file.tell()


def measure(subject: Subject, runners: Sequence[str], seconds: float, rounds: int) -> dict[str, Result | Failure]:
    expected = [floats(Job(subject.model, inputs)) for inputs in subject.unseen]
    found: dict[str, Result | Failure] = {}
    jobs, errors = {}, {}
    for name in runners:
        try:
            job_for = RUNNERS[name](subject)
            errors[name] = relative_error([floats(job_for(inputs)) for inputs in subject.unseen], expected)
            jobs[name] = job_for(subject.unseen[0])
        except Exception as error:
            found[name] = Failure.of(error)
    with torch.inference_mode():
        for name, timing in time_interleaved(jobs, seconds, rounds).items():
            found[name] = (
                timing if isinstance(timing, Failure) else Result(timing, errors[name], *sizes(jobs[name].function))
            )
    return {name: found[name] for name in runners}


def table(results: Mapping[str, Result | Failure]) -> str:
    def cells(result: Result | Failure) -> list[object]:
        if isinstance(result, Failure):
            return [None] * 5 + [f"{result.status}: {result.reason}"]
        megabytes = [None if count is None else count / 1e6 for count in (result.memory_bytes, result.file_bytes)]
        return [result.timing.median_us / 1e3, f"{result.timing.spread:.0%}", result.error, *megabytes, None]

    headings = ["runner", "ms", "spread", "error", "memory, MB", "file, MB", ""]
    return tabulate([[name, *cells(result)] for name, result in results.items()], headings, floatfmt=".3g")


def contest(ours: str, peers: Sequence[str], subjects: Sequence[Mapping[str, Result | Failure]]) -> str:
    """A peer whose error is above the limit for int8 does not count."""
    pairs = []
    for results in subjects:
        valid = [x for name in peers if isinstance(x := results.get(name), Result) and x.error <= USUAL_ERRORS["int8"]]
        if valid and isinstance(own := results.get(ours), Result):
            pairs.append((own, min(valid, key=lambda result: result.timing.median_us)))
    if not pairs:
        return ""
    ratios = [peer.timing.median_us / own.timing.median_us for own, peer in pairs]
    errors = [statistics.geometric_mean(max(pair[side].error, 1e-12) for pair in pairs) for side in (0, 1)]
    return (
        f"{ours} is {statistics.geometric_mean(ratios):.2f}x the best of {', '.join(peers)} over {len(pairs)} "
        f"models, and at least {min(ratios):.2f}x. Its mean error is {errors[0]:.2g}, to their {errors[1]:.2g}.\n"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    add = parser.add_argument
    add("subjects", nargs="*", default=[*SUBJECTS, LANGUAGE], help="any of %(default)s")
    add("--runners", nargs="+", default=list(RUNNERS), choices=list(RUNNERS), metavar="NAME", help="any of %(choices)s")
    add("--threads", type=int, default=1, help="for every runner (default: %(default)s)")
    add("--seconds", type=float, default=15.0, help="of timing for a model, shared by the runners (default: 15)")
    add("--rounds", type=int, default=15, help="to take the median of (default: %(default)s)")
    add("--json", type=Path, default=Path("build/precision.json"), help="where to save (default: %(default)s)")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.subjects if name not in (*SUBJECTS, LANGUAGE)]:
        parser.error(f"no subject is called '{unknown[0]}'")
    torch.set_num_threads(options.threads)

    print(f"{machine.cpu_name()}, {options.threads} thread(s), torch {torch.__version__}\n")
    subjects = {}
    for name in (name for name in options.subjects if name != LANGUAGE):
        subjects[name] = measure(SUBJECTS[name](), options.runners, options.seconds, options.rounds)
        print(f"{name}\n\n{table(subjects[name])}\n", flush=True)
    print(*(contest(ours, peers, list(subjects.values())) for ours, peers in CONTESTS), sep="")
    if subjects:
        saved = {"cpu": machine.cpu_name(), "threads": {options.threads: subjects}}
        options.json.write_text(json.dumps(saved, default=asdict, indent=2))
    if LANGUAGE in options.subjects:
        with torch.no_grad():
            print(
                tabulate(language.perplexities().items(), ["", "SmolLM2's perplexity over float32's"], floatfmt=".3f")
            )
            print(tabulate(language.cosines().items(), ["", "MiniLM's cosine to float32"], floatfmt=".4f"))


if __name__ == "__main__":
    # The exporters' advice would bury the tables.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
