"""Times stillrun beside its peers, after checking every output against eager. Fails if stillrun's is wrong."""

import argparse
import logging
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

import stillrun
from benchmarks import machine, report
from benchmarks.measure import COUNTED, Row, measure, measure_changing_shapes
from benchmarks.peak import peak_gflops
from benchmarks.report import SHAPES
from benchmarks.runners import BACKENDS, OURS, RUNNER_GROUPS, RUNNERS, torchscript
from benchmarks.workloads import GROUPS, build

GROUP_OF = {workload: group for group, workloads in GROUPS.items() for workload in workloads} | {SHAPES: SHAPES}

# The other groups download models, or take minutes.
USUAL = ["small", "further", "large", SHAPES]

# The backends compile anew in every run.
USUAL_RUNNERS = [name for name in RUNNERS if name not in BACKENDS]

# The compiled peers are made for one shape.
SHAPES_RUNNERS = ("stillrun", "stillrun-blas", "eager")


def select(names: Sequence[str], known: Iterable[str], groups: Mapping[str, Iterable[str]]) -> list[str]:
    """The known names that were asked for, alone or through a group."""
    wanted = {member for name in names for member in groups.get(name, [name])}
    return [name for name in known if name in wanted]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    workloads, runners = [*GROUPS, *GROUP_OF], [*RUNNER_GROUPS, *RUNNERS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=USUAL, help=f"any of {', '.join(workloads)} (default: %(default)s)")
    runners_help = "any of %(choices)s (default: all but the backends)"
    add("--runners", nargs="+", default=USUAL_RUNNERS, choices=runners, metavar="NAME", help=runners_help)
    add("--threads", type=int, default=1, help="for every runner (default: %(default)s)")
    add("--seconds", type=float, default=3.0, help="of timing for a workload, shared by the runners (default: 3)")
    add("--rounds", type=int, default=15, help="to take the median of (default: %(default)s)")
    add("--json", type=Path, default=Path("build/benchmarks.json"), help="where to save (default: %(default)s)")
    add("--explain", choices=[name for name in GROUP_OF if name != SHAPES], metavar="WORKLOAD", help="print its plan")
    options = parser.parse_args(argv)

    if unknown := [name for name in options.workloads if name not in workloads]:
        parser.error(f"no workload is called '{unknown[0]}'; choose from {', '.join(workloads)}")
    if options.threads < 1 or options.seconds <= 0 or options.rounds < 2:
        parser.error("a run needs at least one thread, some seconds and two rounds")
    options.workloads = select(options.workloads, GROUP_OF, GROUPS)
    options.runners = select(options.runners, RUNNERS, RUNNER_GROUPS)
    return options


def run(options: argparse.Namespace) -> tuple[dict[str, list[Row]], list[float]]:
    """The rows by group, and the peak as read beside each counted workload."""
    runners = {name: RUNNERS[name] for name in options.runners}
    groups: dict[str, list[Row]] = {}
    peaks = []
    with tqdm(options.workloads, unit="workload", leave=False) as progress:
        for workload in progress:
            if workload == SHAPES:
                progress.set_description("changing shapes")
                row = measure_changing_shapes({n: r for n, r in runners.items() if n in SHAPES_RUNNERS}, options.rounds)
            else:
                row = measure(workload, runners, options.seconds, options.rounds, progress.set_description)
            groups.setdefault(GROUP_OF[workload], []).append(row)
            if workload in COUNTED:
                peaks.append(peak_gflops())
    return groups, peaks


def print_plan(workload: str) -> None:
    model, args = build(workload)
    print(f"The plan of {workload}:\n\n{stillrun.compile(torchscript(model, args)).explain(*args)}\n")


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    torch.set_num_threads(options.threads)
    if options.explain:
        print_plan(options.explain)

    description = machine.describe()  # first, so that a missing compiler costs no finished run
    groups, peaks = run(options)
    # Other work on the machine can only lower a reading.
    description[machine.PEAK] = max([description[machine.PEAK], *peaks])
    print(report.as_text(description, groups))
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(report.as_json(description, groups))
    print(f"\nSaved in {options.json}")
    return 1 if any(name in OURS for rows in groups.values() for row in rows for name in row.failures) else 0


if __name__ == "__main__":
    # TorchScript's deprecation notices and the exporters' advice would bury the progress bar.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.exit(main())
