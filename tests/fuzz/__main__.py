"""Compares the programs of a range of seeds with eager, and prints those that differ, crash or hang."""

import argparse
import multiprocessing
import signal
import sys
import warnings
from collections import Counter
from ctypes import c_int64
from tempfile import TemporaryFile
from typing import TextIO

import torch

from fuzz.generator import generate
from fuzz.judge import CAPTURES, judge
from stillrun import _C

HANG_SECONDS = 60
FAILED = "failed"


def work(seeds: range, capture: str, current: c_int64, outcomes: TextIO) -> None:
    for seed in seeds:
        current.value = seed
        signal.alarm(HANG_SECONDS)
        program = generate(seed)
        try:
            print(*judge(program, capture), sep="\n", file=outcomes, flush=True)
        except Exception as error:
            print(FAILED, file=outcomes, flush=True)
            print(f"seed {seed}: {type(error).__name__}: {error}\n{program}\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds")
    parser.add_argument("--capture", choices=CAPTURES, default="script", help="the way in (default: %(default)s)")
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
    with TemporaryFile("a+") as outcomes:  # It outlasts a worker that crashes.
        while seeds:
            worker = context.Process(target=work, args=(seeds, arguments.capture, current, outcomes))
            worker.start()
            worker.join()
            seed = current.value
            if worker.exitcode:
                print(FAILED, file=outcomes, flush=True)
                fate = "hung" if worker.exitcode == -signal.SIGALRM else f"crashed with exit code {worker.exitcode}"
                print(f"seed {seed}: {fate}\n{generate(seed)}\n", flush=True)
            seeds = range(seed + 1, seeds.stop)
        outcomes.seek(0)
        counts = Counter(outcomes.read().splitlines())
    print(f"{arguments.count} programs", *(f"{count} {what}" for what, count in counts.most_common()), sep="\n  ")
    return int(FAILED in counts)


if __name__ == "__main__":
    sys.exit(main())
