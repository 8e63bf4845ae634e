"""A slow compile shows its stage on a terminal, and nowhere else."""

import io
import threading

import pytest
import torch

import stillrun
from benchmarks.workloads import mlp
from stillrun._capture import progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.shows_export = threading.Event()

    def write(self, text):
        if "exporting the model" in text:
            self.shows_export.set()
        return super().write(text)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_compile_names_its_stage_and_wipes_the_line(is_terminal, monkeypatch):
    stream = Stream(is_terminal)
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    wait = stream.shows_export.wait
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: (wait(10 * is_terminal), x.relu())[1])
    stillrun.compile(mlp(2, 2, 2).eval(), torch.ones(2, 2))
    assert stream.shows_export.is_set() == is_terminal
    assert stream.getvalue().endswith(progress.CLEAR_LINE) if is_terminal else stream.getvalue() == ""
