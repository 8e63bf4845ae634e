"""Times calls: singly for their tail, or in batches, since reading the clock adds much to the smallest."""

import copy
from collections.abc import Callable
from itertools import repeat
from time import perf_counter
from typing import Any, NamedTuple

from stillrun._compat.threads import without_collector
from stillrun._support.call import Call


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


def time_each_call(job: Job, seconds: float, renew_arguments: bool) -> list[float]:
    """The seconds of each call in a turn of about this length. It has at least one."""
    function, args = job
    times: list[float] = []
    end = perf_counter()
    deadline = end + seconds
    with without_collector():
        while not times or end < deadline:
            if renew_arguments:
                args = copy.deepcopy(job.args)
            start = perf_counter()
            function(*args)
            end = perf_counter()
            times.append(end - start)
    return times[1:] or times  # The turn before has pushed the weights out of the caches.


def seconds_per_call(job: Job, count: int) -> float:
    function, args = job
    function(*args)  # the runner before this one has pushed its weights out of the caches
    with without_collector():
        start = perf_counter()
        for _ in repeat(None, count):
            function(*args)
        return (perf_counter() - start) / count


def calls_that_fill(job: Job, seconds: float) -> int:
    count = 1
    while (each := seconds_per_call(job, count)) * count < seconds / 4:
        count *= 4
    return max(1, round(seconds / each))
