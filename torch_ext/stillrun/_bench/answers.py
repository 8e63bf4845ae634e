"""No time counts unless the answer is the original's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from stillrun._bench.timing import Job
from stillrun._support.call import Call, outcome
from stillrun._support.messages import cause_of
from stillrun._trees import leaves
from stillrun._verify.compare import compare

# A runner's first calls differ from its steady ones: TorchScript profiles and then optimises, others plan memory.
CHECKED_CALLS = 4

Answer = dict[str, list[Any]]


class WrongOutputError(Exception):
    pass


@dataclass(frozen=True)
class Failure:
    """Why a runner has no time."""

    status: Literal["missing", "wrong", "failed"]
    reason: str

    @staticmethod
    def of(error: Exception) -> "Failure":
        if isinstance(error, ModuleNotFoundError):
            return Failure("missing", str(error))
        if isinstance(error, WrongOutputError):
            return Failure("wrong", str(error))
        return Failure("failed", cause_of(error))


def flat(value: Any) -> list[Any]:
    """Copies of its numbers, as tensors. The compiled peers keep no containers, and one of them works on arrays."""
    numbers = [x for x in leaves(value) if isinstance(x, int | float) or hasattr(x, "__array__")]
    return [torch.as_tensor(x).clone() for x in numbers]


def tensors_in(value: Any) -> list[Any]:
    return flat([x for x in leaves(value) if hasattr(x, "__array__")])


def answers(job: Job) -> Iterator[Answer]:
    """Of one call after another, each on new copies of the arguments."""

    def run(*args: Any) -> Any:
        with torch.inference_mode():
            return job.function(*args)

    while True:
        parts = outcome(run, Call(job.args, {}))
        yield {"result": flat(parts["result"]), "arguments": tensors_in(parts["arguments"])}


def require_same(got: list[Any], expected: list[Any], place: str, precision: str = "float32") -> None:
    difference = compare(got, expected, place, precision)
    if not difference.is_tolerable:
        raise WrongOutputError(difference)


def require_each(got: Iterable[Answer], expected: Iterable[Answer], precision: str = "float32") -> None:
    """It takes no more from `got` than `expected` has."""
    for number, (theirs, ours) in enumerate(zip(expected, got, strict=False)):
        for part in theirs:
            require_same(ours[part], theirs[part], f"call {number}, {part}", precision)


def require_answers(job: Job, expected: Iterable[Answer]) -> Job:
    require_each(answers(job), expected)
    return job
