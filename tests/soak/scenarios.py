"""Loads on a model, each of which prints its figures as JSON: python -m soak.scenarios NAME NUMBER..."""

import itertools
import json
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import stillrun
from benchmarks.workloads import Dlrm, build
from eager import assert_same
from stillrun._compat import torchscript as jit

THREADS = 8
ROUNDS = 10


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def shapes(batches: int, lengths: int) -> dict[str, float]:
    """Calls encoder_tiny once at each shape, then with one huge request, and then trims."""
    model, _ = build("encoder_tiny_s16")
    fast = stillrun.compile(jit.script(model))
    order = list(itertools.product(range(1, batches + 1), range(1, lengths + 1)))
    random.Random(0).shuffle(order)

    figures = {}
    for name, part in (("at_a_third", order[: len(order) // 3]), ("at_the_end", order[len(order) // 3 :])):
        for shape in part:
            fast(torch.randint(1000, shape))
        figures[name] = resident_mb()
    figures["plans_made"] = fast.stats().plan_misses

    # Its arena is below the default cap on idle ones, so nothing but `trim` gives it back.
    tokens = torch.randint(1000, (2560, 64))
    huge = fast(tokens)
    figures["after_huge"] = resident_mb()
    fast.trim()
    figures["after_trim"] = resident_mb()

    # Eager's own memory would blur the figures, so it runs last.
    assert_same(huge[-4:], model(tokens[-4:]))
    assert_same(fast(tokens[:4]), model(tokens[:4]))
    return figures


def traffic(calls: int) -> dict[str, float]:
    """Calls one model from many threads, at mixed shapes, with one bad request in ten."""
    rows = 100
    model = Dlrm(tables=2, rows=rows).eval().requires_grad_(False)
    fast = stillrun.compile(jit.script(model))
    good, bad = [], []
    for batch, bag in itertools.product((1, 2, 3, 5, 8, 13), (1, 2, 4)):
        for _ in range(2):  # With two requests of each shape, an answer left over from another call is wrong.
            dense, ids = torch.randn(batch, 13), torch.randint(rows, (2, batch, bag))
            answer = fast(dense, ids)
            assert_same(answer, model(dense, ids))
            good.append(((dense, ids), answer.clone()))
        outside = ids.clone()
        outside[-1, -1, -1] = rows
        bad += [(torch.randn(batch, 12), ids), (dense, outside), (dense, ids.float()), (dense, "ids")]

    def client(seed: int) -> Counter[str]:
        choose, counts = random.Random(seed).choice, Counter()
        for turn in range(calls // (THREADS * ROUNDS)):
            if turn % 10 == 9:
                try:
                    fast(*choose(bad))
                except (IndexError, RuntimeError, TypeError):
                    counts["refused"] += 1
            else:
                args, answer = choose(good)
                counts["right"] += torch.equal(fast(*args), answer)
        return counts

    counts, resident, start = Counter(), [], time.perf_counter()
    with ThreadPoolExecutor(THREADS, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for first in range(0, THREADS * ROUNDS, THREADS):
            counts = sum(pool.map(client, range(first, first + THREADS)), counts)
            resident.append(resident_mb())
    return {
        "right": counts["right"],
        "refused": counts["refused"],
        "after_first_round": resident[0],
        "most": max(resident),
        "seconds": time.perf_counter() - start,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(json.dumps({"shapes": shapes, "traffic": traffic}[sys.argv[1]](*map(int, sys.argv[2:]))))
