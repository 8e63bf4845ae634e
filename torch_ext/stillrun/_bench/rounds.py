"""Lets runners take turns, so that the drift of a noisy machine touches all alike."""

import random
from collections.abc import Callable, Iterable

from stillrun._bench.answers import Failure


def take_turns(
    names: Iterable[str], rounds: Iterable[object], turn: Callable[[str], list[float]]
) -> dict[str, list[float] | Failure]:
    """Each round has a new order. Gives the times of all the turns of each runner, or why one of them failed."""
    times: dict[str, list[float]] = {name: [] for name in names}
    failures: dict[str, Failure] = {}
    order = random.Random(0)
    for _ in rounds:
        for name in (name for name in order.sample(list(times), len(times)) if name not in failures):
            try:
                times[name] += turn(name)
            except Exception as error:  # A model with state may run out of it.
                failures[name] = Failure.of(error)
    return {name: failures.get(name) or times[name] for name in times}
