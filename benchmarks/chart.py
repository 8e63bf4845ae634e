"""Draws the README's chart from what the benchmarks saved: stillrun beside its peers, with errors where it rounds."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GROUPS = {"small": "Small models in float32", "large": "Large models in float32"}
INT8_RUNNERS = {"int8-calibrated": "stillrun", "openvino-int8": "OpenVINO", "onnxruntime-int8": "ONNX Runtime"}
OURS, THEIRS, THEIR_TEXT = "#2166ac", "#a6adb5", "#57606a"

Bar = tuple[float, str]  # its length and its label


@dataclass
class Panel:
    title: str
    unit: str
    rows: dict[str, list[Bar]]  # ours comes first in each


def workloads(results: dict[str, Any], group: str) -> Panel:
    rows = {}
    for row in results["groups"][group]["rows"]:
        ours, theirs = row["vs eager"], row["vs eager"] / row["vs best peer"]
        rows[row["workload"]] = [(ours, f"{ours:.1f}x"), (theirs, f"{theirs:.1f}x {row['best peer']}")]
    return Panel(f"{GROUPS[group]}, beside the best peer", "speed-up over eager", rows)


def int8(results: dict[str, Any]) -> Panel:
    def bar(runners: dict[str, Any], name: str) -> Bar:
        speedup = runners["float32"]["timing"]["median_us"] / runners[name]["timing"]["median_us"]
        return speedup, f"{speedup:.1f}x {INT8_RUNNERS[name]}, error {runners[name]['error']:.2g}"

    rows = {model: [bar(runners, name) for name in INT8_RUNNERS] for model, runners in results.items()}
    return Panel("Pretrained models in int8", "speed-up over stillrun in float32", rows)


def decoding(results: dict[str, Any]) -> Panel:
    def bar(runner: dict[str, Any]) -> Bar:
        error = f", divergence {runner['divergence']:.1g}" if runner["divergence"] > 1e-5 else ""
        return runner["decode"], f"{runner['decode']:.0f} {runner['name'].partition(',')[0]}{error}"

    rows = {precision: [bar(runner) for runner in pair] for precision, pair in results.items()}
    return Panel("Decoding with SmolLM2-135M", "tokens a second", rows)


def draw_panel(axes: Axes, panel: Panel) -> None:
    runners = list(zip(*panel.rows.values(), strict=True))
    height = 0.8 / len(runners)
    for place, bars in enumerate(runners):
        lengths, labels = zip(*bars, strict=True)
        places = [y + (place - (len(runners) - 1) / 2) * height for y in range(len(bars))]
        drawn = axes.barh(places, lengths, 0.92 * height, color=THEIRS if place else OURS)
        axes.bar_label(drawn, labels, padding=3, fontsize=8, color=THEIR_TEXT if place else OURS)
    axes.set_yticks(range(len(panel.rows)), list(panel.rows), fontsize=9)
    axes.set_title(panel.title, loc="left", fontsize=11)
    axes.set(xlim=(0, 1.9 * max(length for bars in panel.rows.values() for length, _ in bars)), xlabel=panel.unit)
    axes.invert_yaxis()


def draw(results: dict[str, Any], *more: Panel) -> Figure:
    panels = [*(workloads(results, group) for group in GROUPS), *more]
    lines = (len(panels) + 1) // 2
    figure = Figure(figsize=(11, 4 * lines), layout="constrained", facecolor="white")
    for number, panel in enumerate(panels, 1):
        draw_panel(figure.add_subplot(lines, 2, number), panel)
    machine = results["machine"]
    title = f"stillrun is blue. {machine['cpu']}, {machine['instruction set']}, threads: {machine['threads']}"
    figure.suptitle(title, fontsize=10, color=THEIR_TEXT)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="from `python -m benchmarks small large`")
    parser.add_argument("chart", type=Path, help="the .svg or .png to write")
    parser.add_argument("--precision", type=Path, help="from `make precision`")
    parser.add_argument("--generation", type=Path, help="from `make generation`")
    options = parser.parse_args(argv)

    results = json.loads(options.results.read_text())
    for name in GROUPS:
        if name not in results["groups"] or not all(row["vs eager"] for row in results["groups"][name]["rows"]):
            parser.error(f"the chart needs the times of stillrun and eager on the {name} workloads")
    more, cpu, threads = [], results["machine"]["cpu"], str(results["machine"]["threads"])
    for panel_of, path in ((int8, options.precision), (decoding, options.generation)):
        if path:
            saved = json.loads(path.read_text())
            if saved["cpu"] != cpu or threads not in saved["threads"]:
                parser.error(f"{path} was not measured on {threads} thread(s) of {cpu}")
            more.append(panel_of(saved["threads"][threads]))
    # A fixed salt and no date give the same file for the same figures.
    with rc_context({"svg.hashsalt": "stillrun", "axes.spines.top": False, "axes.spines.right": False}):
        draw(results, *more).savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
