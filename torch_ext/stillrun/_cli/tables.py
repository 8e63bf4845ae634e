"""What each command found, as text."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from stillrun._cli.commands import Document
from stillrun._cli.units import duration, size, threads

# A pipe has no width, and a step that stays on one line is easier to search for.
PIPE_WIDTH = 200
NUMERIC = {"step", "steps", "time", "share", "p50", "p99", "calls", "vs original", "error"}


def show(*parts: Table | str, style: str = "") -> None:
    console = Console(width=None if sys.stdout.isatty() else PIPE_WIDTH)
    with console.capture() as capture:
        for part in parts:
            console.print(Text(part, style) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))
    print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n")


def table(headings: Sequence[str], rows: Iterable[tuple[Sequence[str], str]]) -> Table:
    """A row is its cells and its style. Cells are `Text`, so the brackets of a shape or a path are no markup."""
    columns = (
        Column(name, justify="right", no_wrap=True) if name in NUMERIC else Column(name, overflow="fold")
        for name in headings
    )
    result = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for cells, style in rows:
        result.add_row(*map(Text, cells), style=style)
    return result


def check(document: Document) -> None:
    verdict = "OK" if document["ok"] else "MISMATCH"
    show(f"{verdict}. {document['message']}", style="green" if document["ok"] else "red")


def bench(document: Document) -> None:
    runners = document["runners"]
    baseline = runners["original"]["p50_us"]
    is_reduced = runners["stillrun"]["error"] is not None

    def cells(result: Document) -> list[str]:
        if result["status"] != "ok":
            return [result["status"]]
        speedup = f"{baseline / result['p50_us']:.2f}x" if baseline else ""
        error = [] if result["error"] is None else [f"{result['error']:.2g}"]
        return [duration(result["p50_us"]), duration(result["p99_us"]), speedup, f"{result['calls']:,}", *error]

    rows = (([name, *cells(result)], "bold" * (name == "stillrun")) for name, result in runners.items())
    show(
        table(["runner", "p50", "p99", "vs original", "calls", *["error"] * is_reduced], rows),
        f"\nSingle calls on {threads(document['threads'])}. Each runner with a time gave the original's answer.",
        *["The error is the norm of the difference from that answer, over the answer's own."] * is_reduced,
        *(f"{name}: {result['status']}: {result['reason']}" for name, result in runners.items() if result["reason"]),
    )


def explain(document: Document) -> None:
    steps = document["steps"]
    rows = (
        ([str(number), kernel(step), operators(step), shapes(step), PurePath(step["source"]).name], style_of(step))
        for number, step in enumerate(steps)
    )
    show(
        table(["step", "kernel", "operators", "reads -> writes", "source"], rows),
        "",
        *reasons(steps),
        f"The arena has {size(document['arena_bytes'])}, and at most {size(document['live_bytes'])} are live at once.",
    )


def profile(document: Document) -> None:
    steps, total = document["steps"], document["microseconds"]

    def cost(microseconds: float) -> list[str]:
        return [duration(microseconds), f"{microseconds / total:.1%}"] if microseconds else ["", ""]

    rows = (
        (
            [str(number), *cost(step["microseconds"]), kernel(step), operators(step), PurePath(step["source"]).name],
            style_of(step),
        )
        for number, step in enumerate(steps)
    )
    counts = Counter(step["kernel"] for step in steps if step["microseconds"])
    times = {kernel: sum(step["microseconds"] for step in steps if step["kernel"] == kernel) for kernel in counts}
    totals = (([kernel, str(counts[kernel]), *cost(time)], "") for kernel, time in Counter(times).most_common())
    show(
        table(["step", "time", "share", "kernel", "operators", "source"], rows),
        "",
        table(["kernel", "steps", "time", "share"], totals),
        f"\nThe steps of a call take {duration(total)} on {threads(document['threads'])}.",
    )


def kernel(step: Document) -> str:
    """With its precision, where the dtype of its output does not tell that, and whether it skips rows."""
    notes = [step["precision"]] if step["precision"] and f" {step['precision']}" not in step["output"] else []
    notes += ["live rows"] if step["skips_rows"] else []
    return f"{step['kernel']} ({', '.join(notes)})" if notes else str(step["kernel"])


def operators(step: Document) -> str:
    return ", ".join(name.removeprefix("aten::") for name in step["ops"])


def shapes(step: Document) -> str:
    """With no spaces in a shape, so that a line breaks between two."""
    reads = " ".join(step["inputs"])
    text = f"{reads} -> {step['output'].strip()}" if reads and step["output"] else reads or step["output"]
    return str(text).replace(", ", ",").replace("float32", "f32").replace("int64", "i64")


def falls_back(step: Document) -> bool:
    return bool(step["kernel"] == "fallback")


def style_of(step: Document) -> str:
    return "yellow" if falls_back(step) else ""


def reasons(steps: Sequence[Document]) -> list[str]:
    """Of each fallback, and of each call that a kernel has left to ATen."""
    lines = [
        f"Step {number}, {operators(step)}, {'falls back' if falls_back(step) else 'runs in ATen'}: {step['reason']}"
        for number, step in enumerate(steps)
        if falls_back(step) or step["reason"]
    ]
    return lines if any(map(falls_back, steps)) else [*lines, "No step falls back."]
