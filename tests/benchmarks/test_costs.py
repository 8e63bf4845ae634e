"""stillrun's share of the machine's peak, and how its time and arena grow with the batch."""

import ctypes
import json

import pytest
import torch
import torch.nn.functional as F

import stillrun
from benchmarks import __main__, machine, measure, peak, report
from benchmarks.__main__ import main
from benchmarks.machine import PEAK
from benchmarks.measure import Growth, Row, Timing
from benchmarks.runners import RUNNERS
from benchmarks.workloads import build
from stillrun._bench.timing import Job
from stillrun._compat import torchscript as jit


def cells(table):
    """The first row, by column."""
    header, _, first, *_ = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return dict(zip(header, first, strict=True))


def test_a_multiply_add_counts_as_two_flops():
    assert peak.count_flops(*build("mlp_wide_b64")) == 2 * 64 * (512 * 1024 + 1024 * 1024 + 1024 * 256)


def test_both_products_of_attention_are_counted():
    heads, length, width = 3, 5, 8
    qkv = tuple(torch.randn(3, 1, heads, length, width))
    assert peak.count_flops(F.scaled_dot_product_attention, qkv) == 2 * 2 * heads * length * length * width


def test_the_peak_loop_does_the_flops_that_it_reports():
    multiply_add = peak.load_multiply_add()
    before, after = ctypes.c_float(), ctypes.c_float()
    multiply_add(0, 1.0, 1.0, before)
    flops = multiply_add(100, 1.0, 1.0, after)  # each multiply-add adds one to the sum
    assert flops == 2 * (after.value - before.value) > 0


def test_the_peak_is_a_cores_times_the_threads(monkeypatch):
    monkeypatch.setattr(peak, "core_gflops", lambda: 50.0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert peak.peak_gflops() == 150


@pytest.mark.parametrize("readings", [[50.0, 90.0, 70.0], [90.0, 50.0, 70.0]])
def test_the_best_reading_of_the_peak_counts(monkeypatch, tmp_path, readings):
    remaining = iter(readings)
    for module in (machine, __main__):
        monkeypatch.setattr(module, "peak_gflops", remaining.__next__)
    path = tmp_path / "results.json"
    main(["mlp_b1", "mlp_b1_x10", "dlrm_b1_x10", "--seconds=0.01", "--rounds=2", f"--json={path}", "--runners=eager"])
    assert json.loads(path.read_text())["machine"][PEAK] == 90
    assert not list(remaining)


def test_costs_stand_beside_stillruns_time():
    results = {"stillrun": Timing(1000, 0), "eager": Timing(4000, 0)}
    row = Row("mlp_b1_x10", results, flops=120_000_000, growth=Growth(Timing(125, 0), 64, 608))
    shown = list(cells(report.table([row], peak_gflops=100)).items())
    assert shown[2:5] == [("of peak", "120%"), ("time growth", "8.00x"), ("arena growth", "9.50x")]


def test_an_empty_arena_has_no_growth():
    row = Row("mlp_b1_x10", {"stillrun": Timing(2, 0)}, growth=Growth(Timing(1, 0), 0, 640))
    assert cells(report.table([row], peak_gflops=100))["arena growth"] == ""


def test_a_run_reports_costs_for_a_tenfold_workload_and_not_for_a_small_one(tmp_path, capsys):
    path = tmp_path / "results.json"
    quick = ["--seconds=0.01", "--rounds=2", f"--threads={torch.get_num_threads()}", f"--json={path}"]
    assert main(["dlrm_b32", "dlrm_b32_x10", *quick, "--runners", "stillrun"]) == 0

    small, tenfold = (cells(part) for part in capsys.readouterr().out.split("\n\n") if part.startswith("|"))
    assert tenfold.keys() - small.keys() == {"of peak", "time growth", "arena growth"}

    saved = json.loads(path.read_text())
    (row,) = saved["groups"]["tenfold"]["rows"]
    time_us = row["results"]["stillrun"]["median_us"]
    assert row["flops"] == 10 * peak.count_flops(*build("dlrm_b32"))
    assert row["of peak"] == pytest.approx(row["flops"] / (time_us * 1e-6) / (saved["machine"][PEAK] * 1e9))
    assert row["time growth"] == time_us / row["growth"]["ordinary_time"]["median_us"]

    def arena_bytes(workload):
        model, args = build(workload)
        return stillrun.compile(jit.script(model)).explain(*args).arena_bytes

    assert row["arena growth"] == arena_bytes("dlrm_b32_x10") / arena_bytes("dlrm_b32") > 1


def test_both_batches_share_the_rounds(monkeypatch):
    def batch_as_time(calls, seconds, rounds):
        batches.append(sorted(len(call.args[0]) for call in calls.values()))
        return {name: Timing(len(call.args[0]), 0) for name, call in calls.items()}

    batches = []
    monkeypatch.setattr(measure, "time_interleaved", batch_as_time)
    row = measure.measure("mlp_b1_x10", {"stillrun": RUNNERS["stillrun"]}, 0.01, 2, print)
    assert batches == [[1, 10]]
    assert row.time_growth == 10


def test_a_wrong_output_at_the_ordinary_batch_leaves_no_costs():
    def wrong_for_one_row(model, args):
        return Job(lambda x: model(x) + (len(x) == 1), args)

    row = measure.measure("mlp_b1_x10", {"stillrun": wrong_for_one_row}, 0.01, 2, print)
    assert row.failures["stillrun"].status == "wrong"
    assert set(report.costs(row, peak_gflops=100).values()) == {None}
