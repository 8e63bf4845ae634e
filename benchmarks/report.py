"""The results as Markdown tables and as JSON."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from tabulate import tabulate

from benchmarks.check import Failure
from benchmarks.measure import CHANGING_SHAPES, Row
from benchmarks.timing import Timing

Groups = Mapping[str, Sequence[Row]]

SHAPES = "shapes"
STEADY_TITLE = "microseconds a call"
SHAPES_TITLE = f"microseconds in all for {len(CHANGING_SHAPES)} calls, each with a never-seen shape"


def speedups(row: Row) -> dict[str, float | None]:
    return {
        "vs eager": row.speedup_over("eager"),
        "vs static-runtime": row.speedup_over("static-runtime"),
        "vs best peer": row.speedup_over(row.best_peer),
    }


def geometric_means(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """For each speed-up that some row has: its mean, and how many rows went into that."""
    ratios: dict[str, list[float]] = {column: [] for column in speedups(rows[0])}
    for row in rows:
        for column, ratio in speedups(row).items():
            if ratio is not None:
                ratios[column].append(ratio)
    return {
        column: {"mean": statistics.geometric_mean(values), "rows": len(values)}
        for column, values in ratios.items()
        if values
    }


def time_cell(result: Timing | Failure) -> str:
    if isinstance(result, Failure):
        return result.status
    decimals = 2 if result.median_us < 10 else 1 if result.median_us < 100 else 0
    return f"{result.median_us:,.{decimals}f} ±{result.spread:.0%}"


def table(rows: Sequence[Row]) -> str:
    means = geometric_means(rows)
    lines = [
        {"workload": row.workload}
        | {name: time_cell(result) for name, result in row.results.items()}
        | {"best peer": row.best_peer or ""}
        | {column: f"{ratio:.2f}x" if (ratio := speedups(row)[column]) else "" for column in means}
        for row in rows
    ]
    if means and len(rows) > 1:
        summary = {"workload": "geometric mean"}
        for column, mean in means.items():
            summary[column] = f"{mean['mean']:.2f}x" + (f" ({mean['rows']} rows)" if mean["rows"] < len(rows) else "")
        lines.append(summary)
    return tabulate(lines, headers="keys", tablefmt="pipe", colalign=["left"] + ["right"] * (len(lines[0]) - 1))


def as_text(machine: Mapping[str, object], groups: Groups) -> str:
    parts = [", ".join(f"{key}: {value}" for key, value in machine.items())]
    for group, rows in groups.items():
        title = SHAPES_TITLE if group == SHAPES else STEADY_TITLE
        parts += [f"{group}: {title} (median of the rounds ± half their interquartile range)", table(rows)]
        notes = [
            f"- {row.workload}, {name}: {failure.status}: {failure.reason}"
            for row in rows
            for name, failure in row.failures.items()
        ]
        if notes:
            parts.append("\n".join(notes))
    return "\n\n".join(parts)


def as_json(machine: Mapping[str, object], groups: Groups) -> str:
    document = {
        group: {
            "rows": [asdict(row) | {"best peer": row.best_peer} | speedups(row) for row in rows],
            "geometric means": geometric_means(rows),
        }
        for group, rows in groups.items()
    }
    return json.dumps({"machine": machine, "groups": document}, indent=2) + "\n"
