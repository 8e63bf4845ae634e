"""Compares the programs of a range of seeds with eager, and prints those that differ, crash or hang."""

import argparse
import multiprocessing
import signal
import sys
import warnings
from ctypes import c_int64

import torch

from fuzz.generator import generate
from fuzz.judge import ILL_CONDITIONED, LOST_IN_SCRIPTING, judge
from stillrun import _C

HANG_SECONDS = 30


def work(seeds: range, current: c_int64, counts: dict[str, c_int64]) -> None:
    for seed in seeds:
        current.value = seed
        signal.alarm(HANG_SECONDS)
        program = generate(seed)
        try:
            for reason in judge(program):
                counts[reason].value += 1
        except Exception as error:
            counts["failed"].value += 1
            print(f"seed {seed}: {type(error).__name__}: {error}\n{program}\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds")
    parser.add_argument("--show", action="store_true", help="print the programs and run none")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    _C.verify_every_pass()
    if arguments.show:
        for seed in seeds:
            print(f"# seed {seed}\n{generate(seed)}\n")
        return 0

    context = multiprocessing.get_context("fork")
    current = context.RawValue(c_int64)
    counts = {what: context.RawValue(c_int64) for what in ("failed", LOST_IN_SCRIPTING, ILL_CONDITIONED)}
    while seeds:
        worker = context.Process(target=work, args=(seeds, current, counts))
        worker.start()
        worker.join()
        seed = current.value
        if worker.exitcode:
            counts["failed"].value += 1
            fate = "hung" if worker.exitcode == -signal.SIGALRM else f"crashed with exit code {worker.exitcode}"
            print(f"seed {seed}: {fate}\n{generate(seed)}\n", flush=True)
        seeds = range(seed + 1, seeds.stop)
    print(f"{arguments.count} programs", *(f"{count.value} {what}" for what, count in counts.items()), sep="\n  ")
    return int(counts["failed"].value > 0)


if __name__ == "__main__":
    sys.exit(main())
