"""Times a user's model."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from time import perf_counter
from typing import Any, Literal

import torch
from torch.utils import _pytree as pytree

from stillrun._bench.answers import CHECKED_CALLS, Answer, Failure, answers, require_answers, require_each, tensors_in
from stillrun._bench.forms import PEERS, QUICK_PEERS
from stillrun._bench.rounds import take_turns
from stillrun._bench.timing import Job, time_each_call
from stillrun._compat.quiet import quiet_torchscript
from stillrun._compile import compile
from stillrun._support.call import Call
from stillrun._support.messages import cause_of
from stillrun._verify.compare import compare, rounding_error
from stillrun._verify.originals import callable_copy, eager_copy, is_plain_module, precision_of, unoptimised

ROUNDS = 20

# What a slow model still gets. TorchScript's second call is its first optimised one, and a median needs three.
FEWEST_CHECKED_CALLS = 2
FEWEST_ROUNDS = 3
CHECKING_SECONDS = 1.0


@dataclass(frozen=True)
class Measurement:
    """The times of single calls under one runner, in microseconds, or the reason that it has none."""

    status: Literal["ok", "missing", "wrong", "failed"]
    reason: str = ""
    calls: int = 0
    p50_us: float | None = None
    p99_us: float | None = None
    error: float | None = None  # for a model with narrow weights, as `check` measures it


def bench(
    original: Any,
    inputs: Any,
    *,
    fast: Callable[..., Any] | None = None,
    peers: Sequence[str] = QUICK_PEERS,
    seconds: float = 5.0,
    progress: Callable[[str, float], object] = lambda stage, done: None,
) -> dict[str, Measurement]:
    """Time a module, a script or an `ExportedProgram` as "stillrun", as the "original", and under each of `peers`.

    `inputs` is a tuple of arguments, a mapping of keywords, or one tensor. `fast` is the compiled model, by default
    made here. The peers are "ts-frozen" and "static-runtime", and "onnxruntime", "openvino" and "aoti", which take a
    while to compile. All run on copies, with the threads of `torch.set_num_threads`, and take turns for `seconds` in
    all. One whose answer is not the original's gets no time. `progress` hears of each stage, and of the share that is
    done.
    """
    if unknown := [name for name in peers if name not in PEERS]:
        raise ValueError(f"stillrun: no peer is called '{unknown[0]}'. Choose from {', '.join(PEERS)}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"stillrun: seconds must be positive and finite, but is {seconds}")
    call = Call(*pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, tuple(Call.of(inputs))))

    progress("running the original", 0)
    jobs = {"original": Job.of(eager_copy(original), copy.deepcopy(call))}
    with unoptimised(original):
        expected = first_answers(jobs["original"])

    results: dict[str, list[float] | Failure] = {}
    names = list(dict.fromkeys(("stillrun", *peers)))
    error_of_ours = None

    @contextmanager
    def preparing(name: str) -> Iterator[None]:
        progress(f"preparing {name}", (names.index(name) + 1) / (len(names) + 2) / 2)
        try:
            yield
        except Exception as error:
            results[name] = Failure.of(error)

    with torch.random.fork_rng(devices=[]):
        seed = torch.get_rng_state()
        with preparing("stillrun"):
            with quiet_torchscript():
                model = compiled(original, copy.deepcopy(call)) if fast is None else callable_copy(fast)
            torch.set_rng_state(seed)
            job = Job.of(model, copy.deepcopy(call))
            first = next(ours := answers(job))
            if (precision := precision_of(model)) != "float32":
                error_of_ours = rounding_error([first["result"]], [expected[0]["result"]])
            require_each(chain([first], ours), expected, precision)
            jobs["stillrun"] = job
        for name in names[1:]:
            with preparing(name):
                with quiet_torchscript():
                    job = PEERS[name](original, copy.deepcopy(call))
                torch.set_rng_state(seed)  # Tracing draws the random numbers of a call.
                jobs[name] = require_answers(job, expected)
        writes_arguments = compare(expected[0]["arguments"], tensors_in(call), "").error > 0

        def turn(name: str) -> list[float]:
            with torch.inference_mode():
                return time_each_call(jobs[name], seconds / ROUNDS / len(jobs), renew_arguments=writes_arguments)

        results |= take_turns(jobs, rounds_within(seconds, lambda done: progress("timing", (1 + done) / 2)), turn)
    found = {name: summary(results[name]) for name in ("stillrun", "original", *peers)}
    return found | {"stillrun": replace(found["stillrun"], error=error_of_ours)}


def compiled(original: Any, call: Call) -> Callable[..., Any]:
    return compile(original, *call) if is_plain_module(original) else compile(original)


def first_answers(job: Job) -> list[Answer]:
    deadline = perf_counter() + CHECKING_SECONDS
    source = answers(job)
    found: list[Answer] = []
    try:
        while len(found) < (CHECKED_CALLS if perf_counter() < deadline else FEWEST_CHECKED_CALLS):
            found.append(next(source))
    except Exception as error:
        raise ValueError(f"stillrun: the original model refuses these inputs: {cause_of(error)}") from error
    return found


def rounds_within(seconds: float, progress: Callable[[float], object]) -> Iterator[int]:
    start = perf_counter()
    for number in range(ROUNDS):
        done = (perf_counter() - start) / seconds
        if done > 1 and number >= FEWEST_ROUNDS:
            return
        progress(min(done, 1))
        yield number


def summary(result: list[float] | Failure) -> Measurement:
    if isinstance(result, Failure):
        return Measurement(result.status, result.reason)
    ranked = sorted(result)
    p50, p99 = (ranked[math.ceil(share * len(ranked)) - 1] * 1e6 for share in (0.5, 0.99))
    return Measurement("ok", "", len(ranked), p50, p99)
