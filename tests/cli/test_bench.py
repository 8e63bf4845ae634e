"""`stillrun.bench` times right answers only, on any kind of model, and in bounded time."""

import importlib
import os
import sys
import time

import pytest
import torch
from torch import nn

import stillrun
from stillrun._bench import forms, harness
from stillrun._bench.timing import Job
from stillrun._compat import torchscript as jit


class Accumulate(nn.Module):
    """Keeps state, and would index beyond its table if it met its own writes to `ids` again."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, ids, scale: float):
        self.total.add_(self.table(ids.add_(1)).sum(0) * scale)
        return {"total": self.total.clone(), "ids": ids * 2}


@pytest.mark.parametrize("form", ["module", "script", "export"])
def test_state_writes_keywords_and_dicts_are_timed_on_copies(form):
    model, inputs = Accumulate().eval(), {"ids": torch.tensor([0, 1]), "scale": 0.5}
    original = model if form == "module" else jit.script(model)
    if form == "export":
        original = torch.export.export(model, (), inputs)
    results = stillrun.bench(original, inputs, peers=["ts-frozen"], seconds=0.1)
    assert {name: result.reason for name, result in results.items()} == {
        "stillrun": "",
        "original": "",
        "ts-frozen": "",
    }
    assert all(0 < result.p50_us <= result.p99_us for result in results.values())
    assert (inputs["ids"].tolist(), model.total.tolist()) == ([0, 1], [0] * 4)


@pytest.mark.parametrize(
    ("peer", "status"),
    [
        (lambda *_: importlib.import_module("a_peer_that_is_not_installed"), "missing"),
        (lambda *_: 1 / 0, "failed"),
        (lambda model, call: Job(lambda x: model(x) * 1.01, call.args), "wrong"),
    ],
)
def test_a_peer_without_a_time_says_why(monkeypatch, peer, status):
    monkeypatch.setitem(forms.PEERS, "aoti", peer)
    results = stillrun.bench(jit.script(nn.Tanh()), torch.ones(3), peers=["aoti"], seconds=0.01)
    assert (results["aoti"].status, results["aoti"].p50_us, results["stillrun"].status) == (status, None, "ok")


def test_percentiles_are_of_single_calls():
    result = harness.summary([n * 1e-6 for n in range(200, 0, -1)])
    assert (result.calls, result.p50_us, result.p99_us) == (200, pytest.approx(100), pytest.approx(198))


def test_a_slow_model_gets_few_calls(monkeypatch):
    def slow(x):
        calls.append(time.sleep(0.02))
        return x

    calls = []
    monkeypatch.setattr(harness, "CHECKING_SECONDS", 0.01)
    results = stillrun.bench(slow, torch.ones(1), fast=slow, peers=[], seconds=0.01)
    assert len(calls) == 2 * (harness.FEWEST_CHECKED_CALLS + harness.FEWEST_ROUNDS)
    assert results["original"].p50_us >= 20_000


def test_the_original_script_stays_unoptimised():
    class Twice(nn.Module):
        def forward(self, x):
            return x.tanh() + x.tanh()

    def count_tanh():
        return str(torch.jit.last_executed_optimized_graph()).count("aten::tanh")

    script, x, counts = jit.script(Twice()), torch.ones(3), []
    stillrun.bench(script, x, peers=[], seconds=0.1, progress=lambda *_: counts.append(count_tanh()))
    assert counts[-1] == 2
    for _ in range(3):
        script(x)
    assert count_tanh() == 1


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
def test_telemetry_is_off_before_a_peer_is_imported(peer, monkeypatch):
    seen = []

    def import_module(name):
        seen.append((name, os.environ.get("ORT_DISABLE_TELEMETRY"), sys.modules.get("openvino_telemetry", True)))
        raise ModuleNotFoundError(name)

    monkeypatch.delitem(sys.modules, "openvino_telemetry", raising=False)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr("stillrun._bench.peers.import_module", import_module)
    stillrun.bench(nn.Linear(4, 4), torch.ones(1, 4), peers=[peer], seconds=0.01)
    assert seen == [(peer, "1", None)]
