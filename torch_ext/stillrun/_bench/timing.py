"""Times calls against each other on a noisy machine."""

import copy
import gc
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

from stillrun._call import Call


class Job(NamedTuple):
    """`function(*args)` runs the model once. No wrapper stands between: one would cost as much as a small model."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    @staticmethod
    def of(function: Callable[..., Any], call: Call) -> "Job":
        """Keywords alone need a wrapper."""
        if call.kwargs:
            return Job(lambda args, kwargs: function(*args, **kwargs), (call.args, call.kwargs))
        return Job(function, call.args)


def shuffled_rounds(names: Iterable[str], count: int) -> list[list[str]]:
    """Each round gives every name a turn, in a new order, so that drift touches all alike."""
    everyone, order = list(names), random.Random(0)
    return [order.sample(everyone, len(everyone)) for _ in range(count)]


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def time_each_call(job: Job, seconds: float, renew_arguments: bool) -> list[float]:
    """The seconds of each call in a turn of about this length. It has at least one."""
    function, args = job
    times: list[float] = []
    end = perf_counter()
    deadline = end + seconds
    with collector_paused():
        while not times or end < deadline:
            if renew_arguments:
                args = copy.deepcopy(job.args)
            start = perf_counter()
            function(*args)
            end = perf_counter()
            times.append(end - start)
    return times[1:] or times  # The turn before has pushed the weights out of the caches.
