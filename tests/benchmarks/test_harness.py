"""The benchmark harness reports no time for a wrong answer, and hides no failure."""

import importlib
import itertools
import json
import time

import pytest
import torch

from benchmarks import artifacts, chart, report
from benchmarks.__main__ import main, parse
from benchmarks.measure import CHANGING_SHAPES, Row, Timing, measure_changing_shapes, time_interleaved
from benchmarks.runners import BACKENDS, RUNNERS, eager
from benchmarks.workloads import build
from stillrun._bench.answers import Failure
from stillrun._bench.timing import Job


def slightly_off(model, args):
    return Job(lambda *inputs: model(*inputs) * 1.01, args)


def right_only_once(model, args):
    calls = itertools.count()
    return Job(lambda *inputs: model(*inputs) + next(calls), args)


def wrong_shape(model, args):
    return Job(lambda *inputs: model(*inputs)[0], args)


def crashing(model, args):
    raise RuntimeError("no such operator")


def not_installed(model, args):
    return importlib.import_module("a_peer_that_is_not_installed")


@pytest.fixture
def run_with(monkeypatch, tmp_path):
    """Times mlp_b1 under eager and one stand-in. Gives the exit status and the row of the JSON."""

    def run(name, runner):
        monkeypatch.setitem(RUNNERS, name, runner)
        path = tmp_path / "results.json"
        quick = ["--seconds=0.01", "--rounds=2", f"--threads={torch.get_num_threads()}", f"--json={path}"]
        status = main(["mlp_b1", *quick, "--runners", "eager", name])
        return status, json.loads(path.read_text())["groups"]["small"]["rows"][0]

    return run


def test_a_right_output_is_timed(run_with):
    status, row = run_with("stillrun", eager)
    assert status == 0
    assert row["vs eager"] == row["results"]["eager"]["median_us"] / row["results"]["stillrun"]["median_us"]


@pytest.mark.parametrize("runner", [slightly_off, right_only_once, wrong_shape])
def test_a_wrong_output_of_stillrun_fails_the_run(run_with, runner):
    status, row = run_with("stillrun", runner)
    assert status == 1
    assert row["results"]["stillrun"]["status"] == "wrong"
    assert row["vs eager"] is None


@pytest.mark.parametrize(
    ("runner", "shown"), [(crashing, "failed"), (not_installed, "missing"), (slightly_off, "wrong")]
)
def test_a_peer_without_a_time_shows_why(run_with, capsys, runner, shown):
    status, row = run_with("aoti", runner)
    assert status == 0
    assert row["results"]["aoti"]["status"] == shown
    assert row["best peer"] == "eager"
    assert f"mlp_b1, aoti: {shown}" in capsys.readouterr().out


def test_an_unknown_workload_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["mlp_b2"])
    assert "'mlp_b2'" in capsys.readouterr().err


def test_means_are_geometric_and_say_when_a_row_is_left_out():
    def row(ours, static_runtime):
        others = {"stillrun-blas": Timing(0.5, 0), "eager": Timing(16, 0), "static-runtime": static_runtime}
        return Row("model", {"stillrun": Timing(ours, 0)} | others)

    rows = [row(1, Timing(2, 0)), row(1, Timing(8, 0)), row(4, Failure("failed", "no such operator"))]
    assert [row.best_peer for row in rows] == ["static-runtime", "static-runtime", "eager"]
    assert report.geometric_means(rows)["vs best peer"] == {"mean": pytest.approx(4), "rows": 3}
    assert "4.00x (2 rows)" in report.table(rows, peak_gflops=100)


def test_backends_run_only_when_asked_for():
    assert set(parse([]).runners) == RUNNERS.keys() - BACKENDS.keys()
    assert parse(["--runners", "backends"]).runners == list(BACKENDS)


def test_a_backend_is_compared_with_the_faster_inductor_and_is_no_peer():
    def row(inductor, inductor_frozen):
        times = {"stillrun": 2, "stillrun-export": 3, "eager": 100, "stillrun-backend-frozen": 4}
        times |= {"inductor": inductor, "inductor-frozen": inductor_frozen}
        return Row("model", {name: Timing(time, 0) for name, time in times.items()})

    rows = [row(8, 50), row(50, 32)]
    assert [row.best_peer for row in rows] == ["eager", "eager"]
    means = report.geometric_means(rows)
    assert means["backend vs inductor"]["mean"] == pytest.approx(4)
    assert means["export time"]["mean"] == pytest.approx(1.5)


def test_the_chart_has_a_bar_for_stillrun_and_for_the_best_peer(tmp_path):
    row = Row("model", {"stillrun": Timing(2, 0), "eager": Timing(24, 0), "aoti": Timing(8, 0)})
    machine = {"cpu": "a CPU", "instruction set": "AVX2", "threads": 1, report.PEAK: 100}
    results = report.as_json(machine, {"small": [row], "large": [row]})
    assert [bar.get_width() for bar in chart.draw(json.loads(results)).axes[0].patches] == [12, 3]

    (tmp_path / "results.json").write_text(results)
    chart.main([str(tmp_path / "results.json"), str(tmp_path / "chart.svg")])
    assert "3.0x aoti" in (tmp_path / "chart.svg").read_text()

    (tmp_path / "other.json").write_text(json.dumps({"cpu": "another CPU", "threads": {"1": {}}}))
    with pytest.raises(SystemExit):
        chart.main([str(tmp_path / "results.json"), "chart.svg", f"--precision={tmp_path / 'other.json'}"])


def test_the_chart_shows_rounded_speeds_beside_their_errors():
    times = {"float32": 12, "int8-calibrated": 3, "openvino-int8": 4, "onnxruntime-int8": 6}
    runners = {name: {"timing": {"median_us": time}, "error": time / 100} for name, time in times.items()}
    assert chart.int8({"model": runners}).rows["model"] == [
        (4, "4.0x stillrun, error 0.03"),
        (3, "3.0x OpenVINO, error 0.04"),
        (2, "2.0x ONNX Runtime, error 0.06"),
    ]
    peer = {"name": "llama.cpp Q4_0, flash", "decode": 58.3, "divergence": 0.21}
    assert chart.decoding({"int4": [peer]}).rows == {"int4": [(58.3, "58 llama.cpp Q4_0, divergence 0.2")]}


def test_times_are_microseconds_a_call():
    timings = time_interleaved({"sleep": Job(time.sleep, (0.002,)), "nothing": Job(int, ())}, 0.06, 3)
    assert timings["nothing"].median_us < 2000 <= timings["sleep"].median_us


def test_changing_shapes_never_repeat_for_one_compiled_model():
    histories = []

    def recording(model, args):
        seen = []
        histories.append(seen)
        return Job(lambda tokens: seen.append(tokens.shape) or model(tokens), args)

    row = measure_changing_shapes({"stillrun": recording, "eager": slightly_off}, rounds=2)
    assert [len(seen) for seen in histories] == [len(set(seen)) for seen in histories] == [len(CHANGING_SHAPES) + 1] * 2
    assert list(row.times) == ["stillrun"]
    assert row.failures["eager"].status == "wrong"


def test_a_cached_peer_is_not_reused_for_other_weights_or_shapes():
    model, args = build("mlp_b1")
    original = artifacts.fingerprint(model, args)
    assert artifacts.fingerprint(*build("mlp_b1")) == original
    assert artifacts.fingerprint(model, (torch.randn(2, 64),)) != original
    model[0].bias[0] += 1
    assert artifacts.fingerprint(model, args) != original
