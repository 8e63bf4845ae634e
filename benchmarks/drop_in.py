"""Times what people call, tokenising included: in eager, accelerated, and around a model that `compile` made."""

import argparse
import copy
import functools
import statistics
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
import transformers
from tabulate import tabulate

import stillrun
from benchmarks import machine
from benchmarks.measure import Timing, time_interleaved
from benchmarks.precision.subjects import MINILM, passages
from benchmarks.pretrained import TEXTS, vowel
from stillrun._bench.timing import Job
from stillrun._libraries import models_in

GENERATION: dict[str, Any] = {"do_sample": False, "num_beams": 1, "min_new_tokens": 32, "max_new_tokens": 32}


class Task(NamedTuple):
    obj: Any
    work: Callable[[Any], Any]  # gives texts, or numbers
    generates: bool = False


def sentences(count: int) -> list[str]:
    return [" ".join(text.split()[1 : 9 + index % 4 * 6]) for index, text in enumerate(passages(0)[:count])]


def writer(name: str, head: str, prompt: str) -> Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def write(model: Any) -> Any:
        return tokenizer.batch_decode(model.generate(**tokenizer(prompt, return_tensors="pt"), **GENERATION))

    return Task(getattr(transformers, head).from_pretrained(name, dtype=torch.float32), write, generates=True)


def transcriber(name: str) -> Task:
    processor, sound = transformers.AutoProcessor.from_pretrained(name), vowel()[0].numpy()

    def transcribe(model: Any) -> Any:
        features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
        return processor.batch_decode(model.generate(features, language="en", **GENERATION))

    return Task(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32), transcribe, True)


def encoder(texts: str | list[str]) -> Task:
    return Task(import_module("sentence_transformers").SentenceTransformer(MINILM), lambda model: model.encode(texts))


def reranker() -> Task:
    pairs = [("How is a name bound?", text) for text in sentences(16)]
    model = import_module("sentence_transformers").CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    return Task(model, lambda model: model.predict(pairs))


def pipeline(task: str, name: str, given: Any) -> Task:
    return Task(transformers.pipeline(task, name), lambda pipe: [float(found["score"]) for found in pipe(given)])


def photograph() -> Any:
    return import_module("PIL.Image").fromarray(import_module("skimage.data").chelsea())


TASKS: dict[str, Callable[[], Task]] = {
    "distilgpt2": lambda: writer("distilbert/distilgpt2", "AutoModelForCausalLM", TEXTS[1]),
    "flan_t5_small": lambda: writer(
        "google/flan-t5-small", "AutoModelForSeq2SeqLM", f"Translate to German: {TEXTS[0]}"
    ),
    "whisper_tiny": lambda: transcriber("openai/whisper-tiny"),
    "encode_32": lambda: encoder(sentences(32)),
    "encode_1": lambda: encoder("How is a name bound?"),
    "predict_16": reranker,
    "text_classification": lambda: pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", TEXTS[1]
    ),
    "ner": lambda: pipeline("ner", "dslim/bert-base-NER", "Python was begun in Amsterdam, at the CWI."),
    "image_classification": lambda: pipeline("image-classification", "microsoft/resnet-50", photograph()),
}


def around_compile(task: Task) -> Any:
    """With the model of `compile` for its `forward`, made on the arguments of its first call."""
    obj = copy.deepcopy(task.obj)
    (model,) = models_in(obj)
    plain = copy.deepcopy(model)
    made: list[stillrun.Model] = []

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not made:
            made.append(stillrun.compile(plain, args, kwargs))
        return made[0](*args, **kwargs)

    model.forward = forward
    return obj


def measure(task: Task, seconds: float, rounds: int) -> dict[str, float]:
    objects = {"eager": task.obj, "accelerate": stillrun.accelerate(copy.deepcopy(task.obj), strict=True)}
    objects |= {} if task.generates else {"compile": around_compile(task)}
    expected = task.work(task.obj)
    for obj in objects.values():
        if not task.generates:
            torch.testing.assert_close(torch.tensor(task.work(obj)), torch.tensor(expected), rtol=1e-3, atol=1e-4)
        elif task.work(obj) != expected:
            raise SystemExit("the text is not eager's")
    timings = time_interleaved({name: Job(task.work, (obj,)) for name, obj in objects.items()}, seconds, rounds)
    return {name: timing.median_us / 1e3 for name, timing in timings.items() if isinstance(timing, Timing)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drop_in", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help="any of %(default)s")
    parser.add_argument("--threads", type=int, default=1, help="for every runner (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=4.0, help="of timing for a task (default: 4)")
    parser.add_argument("--rounds", type=int, default=7, help="to take the median of (default: %(default)s)")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.tasks if name not in TASKS]:
        parser.error(f"no task is called '{unknown[0]}'")
    torch.set_num_threads(options.threads)

    rows = []
    ratios: dict[str, list[float]] = {}
    for name in options.tasks:
        times = measure(task := TASKS[name](), options.seconds, options.rounds)
        eager, ours, compiled = times["eager"], times["accelerate"], times.get("compile")
        rows.append([name, eager, ours, compiled, eager / ours, compiled and compiled / ours])
        ratios.setdefault("generate" if task.generates else "the rest", []).append(eager / ours)
    print(f"{machine.cpu_name()}, {options.threads} thread(s), float32, in milliseconds\n")
    print(tabulate(rows, ["task", "eager", "accelerate", "compile", "vs eager", "vs compile"], floatfmt=".3g"), "\n")
    for group, values in ratios.items():
        print(f"Against eager, {group} is {statistics.geometric_mean(values):.2f}x in geometric mean")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    main()
