"""Measures the first answers of `compile`, `load` and `accelerate`."""

import argparse

from benchmarks.machine import cpu_name
from benchmarks.startup.compiled import report_bert, report_compile_times
from benchmarks.startup.large import report_large_model, report_memory_held
from benchmarks.startup.processes import prepare
from benchmarks.startup.waits import report_waits

REPORTS = {
    "load": report_bert,
    "waits": report_waits,
    "memory": report_memory_held,
    "large": report_large_model,
    "compile": report_compile_times,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(REPORTS), default=list(REPORTS))
    names = parser.parse_args().only
    prepare()
    print(f"{cpu_name()}, one thread")
    for name in names:
        REPORTS[name]()
