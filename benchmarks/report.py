"""The results as Markdown tables and as JSON."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from benchmarks.machine import PEAK
from benchmarks.measure import CHANGING_SHAPES, Row, Timing
from benchmarks.workloads import TENFOLD
from stillrun._bench.answers import Failure

Groups = Mapping[str, Sequence[Row]]

SHAPES = "shapes"
STEADY_TITLE = "microseconds a call"
SHAPES_TITLE = f"microseconds in all for {len(CHANGING_SHAPES)} calls, each with a never-seen shape"


def ratios(row: Row) -> dict[str, float | None]:
    """A "vs" is a speed-up. "export time" is that of stillrun-export over that of stillrun, so less is better."""
    return {
        "vs eager": row.ratio("eager", "stillrun"),
        "vs static-runtime": row.ratio("static-runtime", "stillrun"),
        "vs best peer": row.ratio(row.best_peer, "stillrun"),
        "backend vs inductor": row.ratio(row.fastest(["inductor", "inductor-frozen"]), "stillrun-backend-frozen"),
        "export time": row.ratio("stillrun-export", "stillrun"),
    }


def costs(row: Row, peak_gflops: float) -> dict[str, float | None]:
    return {"of peak": row.share_of(peak_gflops), "time growth": row.time_growth, "arena growth": row.arena_growth}


def geometric_means(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """For each ratio that some row has: its mean, and how many rows went into that."""
    found: dict[str, list[float]] = {column: [] for column in ratios(rows[0])}
    for row in rows:
        for column, ratio in ratios(row).items():
            if ratio is not None:
                found[column].append(ratio)
    return {
        column: {"mean": statistics.geometric_mean(values), "rows": len(values)}
        for column, values in found.items()
        if values
    }


def time_cell(result: Timing | Failure) -> str:
    if isinstance(result, Failure):
        return result.status
    decimals = 2 if result.median_us < 10 else 1 if result.median_us < 100 else 0
    return f"{result.median_us:,.{decimals}f} ±{result.spread:.0%}"


def stillrun_cells(row: Row, peak_gflops: float) -> dict[str, str]:
    """Its time, and beside that the costs that the row's workload has."""
    if "stillrun" not in row.results:
        return {}
    cells = {"stillrun": time_cell(row.results["stillrun"])}
    if row.flops is not None:
        cells["of peak"] = f"{share:.0%}" if (share := row.share_of(peak_gflops)) else ""
    if row.workload in TENFOLD:
        cells["time growth"] = ratio_cell(row.time_growth)
        cells["arena growth"] = ratio_cell(row.arena_growth)
    return cells


def ratio_cell(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def table(rows: Sequence[Row], peak_gflops: float) -> str:
    means = geometric_means(rows)
    lines = [
        {"workload": row.workload}
        | stillrun_cells(row, peak_gflops)
        | {name: time_cell(result) for name, result in row.results.items()}
        | {"best peer": row.best_peer or ""}
        | {column: ratio_cell(ratios(row)[column]) for column in means}
        for row in rows
    ]
    if means and len(rows) > 1:
        summary = {"workload": "geometric mean"}
        for column, mean in means.items():
            summary[column] = f"{mean['mean']:.2f}x" + (f" ({mean['rows']} rows)" if mean["rows"] < len(rows) else "")
        lines.append(summary)
    return tabulate(lines, headers="keys", tablefmt="pipe", colalign=["left"] + ["right"] * (len(lines[0]) - 1))


def as_text(machine: Mapping[str, Any], groups: Groups) -> str:
    parts = [", ".join(f"{key}: {value}" for key, value in machine.items())]
    for group, rows in groups.items():
        title = SHAPES_TITLE if group == SHAPES else STEADY_TITLE
        parts += [
            f"{group}: {title} (median of the rounds ± half their interquartile range)",
            table(rows, machine[PEAK]),
        ]
        notes = [
            f"- {row.workload}, {name}: {failure.status}: {failure.reason}"
            for row in rows
            for name, failure in row.failures.items()
        ]
        if notes:
            parts.append("\n".join(notes))
    return "\n\n".join(parts)


def as_json(machine: Mapping[str, Any], groups: Groups) -> str:
    document = {
        group: {
            "rows": [
                asdict(row) | {"best peer": row.best_peer} | ratios(row) | costs(row, machine[PEAK]) for row in rows
            ],
            "geometric means": geometric_means(rows),
        }
        for group, rows in groups.items()
    }
    return json.dumps({"machine": machine, "groups": document}, indent=2) + "\n"
