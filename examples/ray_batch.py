"""Scores the rows of a NumPy array on Ray actors, each of which receives the compiled model by pickle."""

import argparse
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from numpy.typing import NDArray

import stillrun

Array = NDArray[Any]


class Scorer:
    def __init__(self, model: stillrun.Model) -> None:
        torch.set_num_threads(1)  # An actor has one core.
        self.model = model

    def score(self, rows: Array) -> Array:
        scores: torch.Tensor = self.model(torch.tensor(rows))  # A copy, because Ray's arrays are read-only.
        return scores.numpy()


def score(model: stillrun.Model, rows: Array, actors: int, batch: int) -> Iterator[Array]:
    """The scores of each batch, in order. Each actor has two batches at most, so the rows need not fit in memory."""
    shared = ray.put(model)
    actor_class: Any = ray.remote(num_cpus=1)(Scorer)
    scorers = [actor_class.remote(shared) for _ in range(actors)]
    pending: deque[ray.ObjectRef[Array]] = deque()
    for turn, start in enumerate(range(0, len(rows), batch)):
        if len(pending) == 2 * actors:
            yield ray.get(pending.popleft())
        pending.append(scorers[turn % actors].score.remote(np.asarray(rows[start : start + batch])))
    for scores in pending:
        yield ray.get(scores)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a saved model that takes a batch of rows and returns one tensor")
    parser.add_argument("rows", type=Path, help="a .npy file")
    parser.add_argument("output", type=Path, help="the .npy file to write")
    parser.add_argument("--address", default="local", help="of a Ray cluster; by default, start one on this machine")
    parser.add_argument("--actors", type=positive, help="by default and at most, one for each CPU of the cluster")
    parser.add_argument("--batch", type=positive, default=1024, help="the rows in one call")
    options = parser.parse_args()
    try:
        model = stillrun.load(options.model)
        rows = np.load(options.rows, mmap_mode="r")
        if not isinstance(rows, np.ndarray) or rows.ndim == 0 or len(rows) == 0:
            raise ValueError(f"{options.rows} is not an array of rows")
        Scorer(model).score(rows[: options.batch])  # Rows that do not fit the model fail before a cluster starts.
    except (OSError, EOFError, RuntimeError, TypeError, ValueError) as error:
        parser.error(str(error))

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with ray.init(options.address, include_dashboard=False):
        cpus = max(1, int(ray.cluster_resources().get("CPU", 0)))
        actors = min(options.actors or cpus, cpus)  # One more would wait for a CPU for ever.
        np.save(options.output, np.concatenate(list(score(model, rows, actors, options.batch))))
    print(f"Scored {len(rows)} rows on {actors} actors.")


if __name__ == "__main__":
    main()
