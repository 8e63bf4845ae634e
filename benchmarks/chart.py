"""Draws the README's chart from the JSON of a run: the speed-up over eager, of stillrun and of the best peer."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

TITLES = {"small": "Small models, bound by overhead", "large": "Large models, bound by arithmetic"}
OURS, THEIRS = "#2166ac", "#a6adb5"
BAR = 0.38  # of the distance between two workloads


def draw_group(axes: Axes, rows: Sequence[dict[str, Any]]) -> None:
    ours = [row["vs eager"] for row in rows]
    theirs = [row["vs eager"] / row["vs best peer"] for row in rows]
    places = range(len(rows))
    bars = axes.barh([y - BAR / 2 for y in places], ours, BAR, color=OURS, label="stillrun")
    axes.bar_label(bars, [f"{x:.1f}x" for x in ours], padding=3, fontsize=9, color=OURS, weight="bold")
    bars = axes.barh([y + BAR / 2 for y in places], theirs, BAR, color=THEIRS, label="the best peer on that workload")
    labels = [f"{x:.1f}x {row['best peer']}" for x, row in zip(theirs, rows, strict=True)]
    axes.bar_label(bars, labels, padding=3, fontsize=8, color="#57606a")
    axes.set_yticks(places, [row["workload"] for row in rows])
    axes.set(xlim=(0, 1.2 * max(ours + theirs)), ylim=(len(rows) - 0.4, -0.6))


def draw(results: dict[str, Any]) -> Figure:
    groups = [results["groups"][name]["rows"] for name in TITLES]
    figure = Figure(figsize=(8, 8.5), layout="constrained", facecolor="white")
    panels = figure.subplots(len(groups), height_ratios=[len(rows) for rows in groups])
    for axes, title, rows in zip(panels, TITLES.values(), groups, strict=True):
        draw_group(axes, rows)
        axes.set_title(title, loc="left", fontsize=11)
    machine = results["machine"]
    panels[-1].set_xlabel(
        f"speed-up over eager ({machine['cpu']}, {machine['instruction set']}, threads: {machine['threads']})"
    )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="from `python -m benchmarks small large`")
    parser.add_argument("chart", type=Path, help="the .svg or .png to write")
    options = parser.parse_args(argv)

    results = json.loads(options.results.read_text())
    for name in TITLES:
        if name not in results["groups"] or not all(row["vs eager"] for row in results["groups"][name]["rows"]):
            parser.error(f"the chart needs the times of stillrun and eager on the {name} workloads")
    # A fixed salt and no date give the same file for the same figures.
    with rc_context({"svg.hashsalt": "stillrun", "axes.spines.top": False, "axes.spines.right": False}):
        draw(results).savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
