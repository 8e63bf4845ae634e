"""What a command found, as a picture."""

from collections.abc import Callable
from pathlib import Path

from matplotlib import rc_context
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stillrun._cli.commands import Document
from stillrun._cli.units import duration, size, threads, unit_for

BLUE, GREY, ORANGE, INK = "#2166ac", "#a6adb5", "#d9730d", "#24292f"
BLOCK_COLOURS = ["#92c5de", "#4393c3", "#c6dbef", "#6baed6"]

# More names than this run into each other.
MOST_NAMED_STEPS = 40


def require_writable(path: Path) -> None:
    """Asked before the work, which may take minutes."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"stillrun: --plot '{path}' needs the suffix of a format, such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"stillrun: --plot '{path}': there is no folder '{path.parent}'")


def save(draw: Callable[[Document, str], Figure], document: Document, name: str, path: Path) -> None:
    # The dollar signs in a file's name are no formula.
    with rc_context(
        {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        draw(document, name).savefig(path, dpi=150)


def bench(document: Document, name: str) -> Figure:
    runners = document["runners"]
    figure = Figure(figsize=(8, 1.5 + 0.45 * len(runners)), layout="constrained")
    axes = figure.subplots()
    longest = max(result["p99_us"] or 0 for result in runners.values()) or 1
    scale, unit = (1, "microseconds") if longest < 2000 else (1000, "milliseconds")
    for row, (runner, result) in enumerate(runners.items()):
        label, end = result["status"], 0
        if result["status"] == "ok":
            p50, end = result["p50_us"] / scale, result["p99_us"] / scale
            axes.barh(row, p50, 0.6, color=BLUE if runner == "stillrun" else GREY)
            axes.plot([p50, end], [row, row], color=INK, linewidth=1, marker="|", markevery=[1], markersize=8)
            label = f"{duration(result['p50_us'])}, p99 {duration(result['p99_us'])}"
        axes.annotate(label, (end, row), (6, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_yticks(range(len(runners)), list(runners))
    axes.set(xlim=(0, 1.35 * longest / scale), ylim=(len(runners) - 0.4, -0.6))
    axes.set_xlabel(f"{unit} a call (bar: p50, line: to p99)")
    axes.set_title(f"{name} on {threads(document['threads'])}", loc="left")
    return figure


def explain(document: Document, name: str) -> Figure:
    steps, blocks, arena = document["steps"], document["blocks"], document["arena_bytes"]
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    scale, unit = unit_for(arena)
    live = [0.0] * len(steps)
    for number, block in enumerate(blocks):
        span = range(block["first_step"], min(block["last_step"] + 1, len(steps)))
        axes.broken_barh(
            [(span.start - 0.5, len(span))],
            (block["offset"] / scale, block["bytes"] / scale),
            facecolor=BLOCK_COLOURS[number % len(BLOCK_COLOURS)],
            edgecolor="white",
            linewidth=0.5,
            label="" if number else "a block, while in use",
        )
        for step in span:
            live[step] += block["bytes"] / scale
    if blocks:
        edges = [step - 0.5 for step in range(len(steps) + 1)]
        axes.stairs(live, edges, baseline=None, color=INK, label=f"live: at most {size(document['live_bytes'])}")
        axes.axhline(arena / scale, color=ORANGE, linestyle="--", label=f"arena: {size(arena)}")
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    else:
        axes.text(0.5, 0.5, "This plan needs no arena.", ha="center", transform=axes.transAxes)

    if len(steps) <= MOST_NAMED_STEPS:
        labels = [f"{number} {step['kernel']}" for number, step in enumerate(steps)]
        axes.set_xticks(range(len(steps)), labels, rotation=60, ha="right", rotation_mode="anchor", fontsize=8)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlim=(-0.5, max(len(steps), 1) - 0.5), ylim=(0, 1.05 * arena / scale or 1))
    axes.set(xlabel="step", ylabel=f"offset in {unit}")
    axes.set_title(f"The arena of {name}", loc="left")
    return figure
